"""Draws the pictures of docs/api.md: `python -m bench.mask_pictures docs/plots/masks`."""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

from bench import masks
from cp_kernels import Mask

_LENGTH = 128
_PICTURES = {
    "causal": Mask.causal(),
    "window": Mask.window(24, 8),
    "documents": Mask.documents([0, 48, 64, _LENGTH]),
    "rectangles": Mask.rectangles([(0, 48, 0, 80), (32, 112, 64, 96)]),
    "blocks": masks.video(_LENGTH, block=4, frames=5, text=2),
    "prefix": masks.prefix(_LENGTH, 0.4),
    "images": masks.image_spans(_LENGTH, images=2),
    "sink": masks.attention_sink(_LENGTH, window=24, sinks=8),
    "packed": Mask.causal() & Mask.documents([0, 48, 64, _LENGTH]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for name, mask in _PICTURES.items():
        figure = Figure(figsize=(1, 1))
        axes = figure.add_axes((0, 0, 1, 1))
        axes.imshow(mask.dense(_LENGTH, _LENGTH), cmap="Blues", vmin=-0.1, vmax=1.3, interpolation="nearest")
        axes.set_axis_off()
        figure.savefig(folder / f"{name}.png", dpi=_LENGTH, metadata={"Software": None})


if __name__ == "__main__":
    main()
