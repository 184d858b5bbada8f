"""A file of replay rows, in blocks that each have a checksum.

Rows with images are compressed, each block as one Zstandard frame. Its window reaches back to an
environment's earlier rows, so a picture that several rows share is stored once.
"""

import contextlib
import errno
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import zstandard

CHUNK_BYTES = 2**24
WINDOW_BITS = 26
# Damage costs a whole block of rows, and each block is a line in every manifest that lists it.
MOST_BLOCKS, LEAST_BLOCK_BYTES = 64, 4096


@dataclass(frozen=True, kw_only=True)
class Segment:
    """The replay's rows from number `first` on, with a checksum for every `block_rows` of them."""

    file: str
    first: int
    count: int
    block_rows: int
    crc32s: list[int]
    # The size of each block if they are compressed, and None if they are the rows as they are.
    compressed_bytes: list[int] | None = None

    def numbers(self, block: int) -> range:
        every = range(self.first, self.first + self.count)
        return every[block * self.block_rows :][: self.block_rows]

    def offset(self, block: int, width: int) -> int:
        """Where that block starts in the file, for rows of `width` bytes."""
        if self.compressed_bytes is None:
            return min(block * self.block_rows, self.count) * width
        return sum(self.compressed_bytes[:block])

    def size(self, width: int) -> int:
        return self.offset(len(self.crc32s), width)


class Span(NamedTuple):
    """The last rows of one block of a segment, by their numbers in the run."""

    segment: Segment
    block: int
    numbers: range


def write(
    path: Path,
    numbers: range,
    width: int,
    read: Callable[[int, int], np.ndarray],
    *,
    compress: bool,
) -> Segment:
    """Write the rows of those numbers, which `read(start, stop)` gives, a chunk at a time."""
    least = 2**WINDOW_BITS if compress else LEAST_BLOCK_BYTES
    block_rows = max(-(-len(numbers) // MOST_BLOCKS), -(-least // width))
    stride, crc32s, sizes = max(1, CHUNK_BYTES // width), list[int](), list[int]()
    options = zstandard.ZstdCompressionParameters(
        compression_level=1, window_log=WINDOW_BITS, enable_ldm=True
    )
    compressor = zstandard.ZstdCompressor(compression_params=options)

    def pieces(first: int, end: int) -> Iterator[bytes | memoryview]:
        stream = compressor.compressobj((end - first) * width) if compress else None
        for start in range(first, end, stride):
            chunk = read(start, min(start + stride, end)).data
            yield stream.compress(chunk) if stream else chunk
        if stream:
            yield stream.flush()

    with path.open("wb") as file:
        for first in numbers[::block_rows]:
            crc = size = 0
            for piece in pieces(first, min(first + block_rows, numbers.stop)):
                crc, size = zlib.crc32(piece, crc), size + file.write(piece)
            crc32s.append(crc)
            sizes.append(size)
    return Segment(
        file=path.name,
        first=numbers.start,
        count=len(numbers),
        block_rows=block_rows,
        crc32s=crc32s,
        compressed_bytes=sizes if compress else None,
    )


def is_intact(path: Path, segment: Segment, block: int, width: int) -> bool:
    """Whether that block is there, and passes its checksum."""
    start, stop, crc = segment.offset(block, width), segment.offset(block + 1, width), 0
    with damage_aside(), path.open("rb") as file:
        file.seek(start)
        for left in range(stop - start, 0, -CHUNK_BYTES):
            crc = zlib.crc32(file.read(min(left, CHUNK_BYTES)), crc)
        return crc == segment.crc32s[block]
    return False


def read(path: Path, span: Span, width: int) -> Iterator[np.ndarray]:
    """The rows of an intact span, in chunks of `[N, width]`."""
    (segment, block, numbers), stride = span, max(1, CHUNK_BYTES // width)
    with path.open("rb") as file:
        file.seek(segment.offset(block, width))
        compressed = segment.compressed_bytes is not None
        source = zstandard.ZstdDecompressor().stream_reader(file) if compressed else file
        source.seek((numbers.start - segment.numbers(block).start) * width, 1)
        for start in numbers[::stride]:
            rows = np.empty((min(stride, numbers.stop - start), width), np.uint8)
            if source.readinto(rows.data.cast("B")) != rows.size:
                raise OSError(errno.EIO, "it was cut short while it was read", str(path))
            yield rows


@contextlib.contextmanager
def damage_aside() -> Iterator[None]:
    """Pass over a missing file or a bad sector. Others, such as of permissions, are no loss."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.EIO):
            raise
