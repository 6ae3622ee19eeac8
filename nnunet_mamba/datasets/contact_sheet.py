"""One picture of every labelled case, to see at a glance that labels sit on organs."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from nnunet_mamba.datasets.dataset import Dataset, Scan
from nnunet_mamba.io.overlay import SOFT_TISSUE_HU, label_colour, overlay

_TILE = 192
_LINE = 18


def make_tile(scan: Scan, counts: np.ndarray, dataset: Dataset) -> Image.Image:
    """The slice that shows most organs, with the patient's front at the top. `counts` is (slices, values)."""
    assert scan.labels is not None
    index = int(np.log1p(counts).sum(axis=1).argmax())
    step = max(1, max(scan.image.shape[1:]) // _TILE)
    view = np.s_[index, :: step if scan.direction[4] > 0 else -step, ::step]
    image, labels = scan.image[view], scan.labels[view]
    if dataset.channel == "CT":
        image = np.clip(image.astype(np.float32), *SOFT_TISSUE_HU)
    return ImageOps.pad(Image.fromarray(overlay(labels, image)), (_TILE, _TILE), Image.Resampling.BILINEAR)


def write_contact_sheet(path: Path, tiles: Mapping[str, Image.Image], dataset: Dataset) -> None:
    """`tiles` by caption, under a legend."""
    columns = max(4, math.ceil(math.sqrt(len(tiles))))
    values = sorted({value for organ in dataset.organs for value in dataset.label_values(organ)})
    top = math.ceil(len(values) / columns) * _LINE
    sheet = Image.new("RGB", (columns * _TILE, top + math.ceil(len(tiles) / columns) * (_TILE + _LINE)))
    draw = ImageDraw.Draw(sheet)
    for position, value in enumerate(values):
        row, column = divmod(position, columns)
        organs = [organ for organ in dataset.organs if value in dataset.label_values(organ)]
        x, y = column * _TILE + 4, row * _LINE + 3
        draw.rectangle((x, y, x + 11, y + 11), label_colour(value))
        draw.text((x + 16, y), "+".join(organs), font_size=11)
    for position, (caption, tile) in enumerate(tiles.items()):
        row, column = divmod(position, columns)
        x, y = column * _TILE, top + row * (_TILE + _LINE)
        draw.text((x + 4, y + 3), caption, font_size=11)
        sheet.paste(tile, (x, y + _LINE))
    sheet.save(path, compress_level=1)
