"""The built-in image encoder."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from slipring.data.layout import Column

CHANNELS = (16, 32, 32, 32)
# An image is halved until its shorter side is no longer than this.
SMALLEST_MAP = 6


def as_image(leaf: Column, values: Tensor) -> Tensor:
    """A batch of a leaf's values as `[B, channels, height, width]` in [0, 1]."""
    assert leaf.image_axis is not None and leaf.bounds is not None
    sides = leaf.image_axis + 1, leaf.image_axis + 2
    image = values.reshape(-1, *leaf.shape).float().movedim(sides, (-2, -1))
    height, width = image.shape[-2:]
    image, (low, high) = (
        image.reshape(-1, leaf.size // (height * width), height, width),
        leaf.bounds,
    )
    return (image - low if low else image) / (high - low)


class ConvEncoder(nn.Module):
    """Strided convolutions for each image. Other leaves pass through beside their features."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().__init__()
        self.towers = nn.ModuleList(
            tower(*shape) if len(shape) == 3 else nn.Identity() for shape in shapes.values()
        )

    def forward(self, leaves: Mapping[str, Tensor]) -> Tensor:
        pairs = zip(self.towers, leaves.values(), strict=True)
        return torch.cat([_features(layers, leaf) for layers, leaf in pairs], dim=1)


def _features(layers: nn.Module, x: Tensor) -> Tensor:
    if isinstance(layers, nn.Sequential):
        # With channels first, oneDNN takes ten times as long over the first layer's gradient.
        x = x.to(next(iter(layers.parameters())).dtype, memory_format=torch.channels_last)
    return layers(x).flatten(1).float()


def tower(channels: int, height: int, width: int) -> nn.Sequential:
    """The convolutions for one image of this shape."""
    layers: list[nn.Module] = []
    side = min(height, width)
    while side > SMALLEST_MAP:
        stride = 4 if side >= 64 else 2
        outputs = CHANNELS[min(len(layers) // 2, len(CHANNELS) - 1)]
        layers += [nn.Conv2d(channels, outputs, 2 * stride, stride, stride // 2), nn.ReLU()]
        channels, side = outputs, side // stride
    return nn.Sequential(*layers or [nn.Conv2d(channels, CHANNELS[1], 3, 1, 1), nn.ReLU()])
