"""One self-contained HTML page: the table, each organ's distribution, and three cases to look at."""

import base64
import io
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from nnunet_mamba.evaluation.masks import Volume, check_shape, parallel_cases, read_volume
from nnunet_mamba.evaluation.metrics import METRICS, Label, members
from nnunet_mamba.evaluation.protocols import as_slices
from nnunet_mamba.evaluation.results import Result, figure
from nnunet_mamba.evaluation.statistics import INTERVALS
from nnunet_mamba.io.overlay import SOFT_TISSUE_HU, label_colour, overlay

# Drawn in the colours of these labels, which differ from the organs' in a dataset of up to four.
_MISTAKES = {6: "missed", 7: "excess", 5: "another label"}
_PICTURE_SIZE = 400
_AIR_HU = -500


def render_report(
    result: Result, method: str, read: Callable[[str], tuple[Volume, Volume]], images: dict[str, Path]
) -> str:
    """`read` gives a case's reference and prediction. Plots and cases go by the default scores under any protocol."""
    scores = result.default or result
    owners = _owners(result.names)

    def example(role: str, case: str, dice: float) -> dict[str, Any]:
        reference, prediction = read(case)
        image = read_volume(images[case], mask=False) if images else None
        if image:
            check_shape(reference, image)
        views = list(_views(reference, prediction, image, list(owners)))
        return {"role": role, "case": case, "dice": figure("dice", dice), "views": views}

    with ThreadPoolExecutor(parallel_cases()) as pool:
        examples = list(pool.map(lambda chosen: example(*chosen), _examples(scores)))
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    return environment.get_template("report.html.jinja").render(
        result=result,
        method=method,
        table=result.table(),
        headline={result.heading(each): figure(each, result.estimate(each).mean) for each in result.protocol.metrics},
        definitions=[METRICS[metric] for metric in result.protocol.metrics],
        intervals=INTERVALS,
        plots=[_plot(scores, metric) for metric in ("dice", "hd95")],
        examples=examples,
        legend=[(_css(number), name) for number, name in owners.items()],
        mistakes=[(_css(number), name) for number, name in _MISTAKES.items()],
    )


def _owners(names: dict[Label, str]) -> dict[int, str]:
    """Each scored integer, with the name of the smallest region that holds it."""
    by_size = sorted(names, key=lambda label: -len(members(label)))
    return dict(sorted({number: names[label] for label in by_size for number in members(label)}.items()))


def _css(label: int) -> str:
    return "#" + bytes(label_colour(label)).hex()


def _plot(result: Result, metric: str) -> dict[str, Any]:
    """Quartiles and a dot for each case, in per cent of the axis. A miss is so far that distances need a log scale."""
    values = result.values(metric)
    if METRICS[metric].is_distance:
        top = np.nanmax(values, initial=3)
        ticks = [tick for tick in (0, 1, 3, 10, 30, 100, 300, 1000, 3000) if tick <= top]
        places, marks = np.log1p(values) / math.log1p(top), {tick: math.log1p(tick) / math.log1p(top) for tick in ticks}
    else:
        places, marks = values, {tick: tick / 100 for tick in range(0, 101, 20)}
    rows = []
    for column, (label, name) in enumerate(result.names.items()):
        dots = [
            (f"{case}: {figure(metric, value)}", round(100 * place, 2))
            for case, value, place in zip(result.scores, values[:, column], places[:, column], strict=True)
            if not math.isnan(value)
        ]
        quartiles = np.percentile([place for _, place in dots], [25, 50, 75]).round(2).tolist() if dots else None
        rows.append({"name": name, "colour": _css(members(label)[0]), "dots": dots, "quartiles": quartiles})
    return {
        "title": result.heading(metric) + ", on a logarithmic scale" * METRICS[metric].is_distance,
        "rows": rows,
        "ticks": {tick: round(100 * at, 2) for tick, at in marks.items()},
    }


def _examples(result: Result) -> list[tuple[str, str, float]]:
    """The role, name and mean Dice of the worst, median and best case."""
    rows = zip(result.scores, result.values("dice"), strict=True)
    ranked = sorted((float(np.nanmean(row)), case) for case, row in rows if not np.isnan(row).all())
    roles = {(len(ranked) - 1) // 2: "Median", len(ranked) - 1: "Best", 0: "Worst"} if ranked else {}
    return [(role, ranked[index][1], ranked[index][0]) for index, role in sorted(roles.items())]


def _views(reference: Volume, prediction: Volume, image: Volume | None, shown: list[int]) -> Iterator[dict[str, Any]]:
    """The slice with the most labelled voxels, and the one with the most mistakes."""
    stacks = as_slices(reference.array), as_slices(prediction.array)
    kept = np.zeros(2**16, np.uint16)
    kept[shown] = shown
    sizes, mistakes = [], []
    for first, second in zip(*stacks, strict=True):
        differs = first != second
        sizes.append(np.count_nonzero(kept[first[first != 0]]))
        mistakes.append(np.count_nonzero(kept[first[differs]] | kept[second[differs]]))
    chosen = {int(np.argmax(sizes)): "the most labelled"} if any(sizes) else {}
    if any(mistakes):
        worst = int(np.argmax(mistakes))
        chosen[worst] = "the most labelled, and the most mistakes" if worst in chosen else "the most mistakes"
    for index, reason in chosen.items():
        expected, predicted = (kept[stack[index]] for stack in stacks)
        box = _frame((expected | predicted) != 0, reference.steps[-2:])
        pictures = _pictures(expected[box], predicted[box], as_slices(image.array)[index][box] if image else None)
        yield {
            "caption": f"Slice {index + 1} of {len(stacks[0])}: {reason}" if len(stacks[0]) > 1 else "",
            "pictures": {name: _data_url(picture, reference) for name, picture in pictures.items()},
        }


def _pictures(expected: np.ndarray, predicted: np.ndarray, scan: np.ndarray | None) -> dict[str, np.ndarray]:
    labelled = (expected | predicted) != 0
    low, high = SOFT_TISSUE_HU
    if scan is not None and scan.min() < _AIR_HU and low < np.median(scan[labelled]) < high:
        scan = np.clip(scan, low, high)  # beside air, soft organs would all be one grey
    missed, excess, confused = _MISTAKES
    wrong = np.select([expected == predicted, predicted == 0, expected == 0], [0, missed, excess], confused)
    mistakes = overlay(wrong, labelled if scan is None else scan, opacity=1)
    mistakes >>= (wrong == 0)[..., None]  # dims what is right
    return {"Reference": overlay(expected, scan), "Prediction": overlay(predicted, scan), "Mistakes": mistakes}


def _frame(labelled: np.ndarray, spacing: tuple[float, ...]) -> tuple[slice, ...]:
    """A square around the labels with some of their surroundings, as far as the slice reaches."""
    spans = [np.flatnonzero(labelled.any(axis=1 - axis))[[0, -1]] for axis in (0, 1)]
    side = max(
        1.15 * max((last - first + 1) * step for (first, last), step in zip(spans, spacing, strict=True)),
        96 * min(spacing),
    )
    box = []
    for span, step, size in zip(spans, spacing, labelled.shape, strict=True):
        length = min(math.ceil(side / step), size)
        start = int(np.clip((span.sum() + 1 - length) // 2, 0, size - length))
        box.append(slice(start, start + length))
    return tuple(box)


def _data_url(picture: np.ndarray, grid: Volume) -> str:
    """With square pixels and, for axial slices, the front at the top and the patient's right on the left."""
    if grid.directions is not None:
        picture = np.flip(picture, tuple(axis for axis in (0, 1) if grid.directions[axis - 2, 1 - axis] < -0.5))
    extent = np.multiply(picture.shape[:2], grid.steps[-2:])
    height, width = np.maximum(extent * _PICTURE_SIZE / extent.max(), 1).round().astype(int).tolist()
    content = io.BytesIO()
    Image.fromarray(picture).resize((width, height), Image.Resampling.BOX).save(content, "png", compress_level=1)
    return "data:image/png;base64," + base64.b64encode(content.getvalue()).decode()
