"""Where the presets are. It imports little, since `--help` lists them."""

from pathlib import Path

# A link to the checkout's `configs/`, which a wheel carries as a folder.
PRESETS = Path(__file__).parent / "presets"


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))
