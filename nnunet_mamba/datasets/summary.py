"""What a person wants to know about a converted dataset."""

from collections.abc import Iterable
from pathlib import Path

from nnunet_mamba.datasets.folds import FOLDS
from nnunet_mamba.errors import listing
from nnunet_mamba.io.folders import dataset_number
from nnunet_mamba.io.json_files import read_json
from nnunet_mamba.resources import allowed_cpus

CONTACT_SHEET = "contact_sheet.png"


def note(heading: str, items: Iterable[object]) -> list[str]:
    """One line for the summary, or none if there is nothing to list."""
    items = list(items)
    return [f"{heading} ({len(items)}): {listing(items)}"] if items else []


def summarise(folder: Path) -> str:
    """Cases, folds, organs, what is absent and what to run next, for a folder that `write_dataset` wrote."""
    description, folds = read_json(folder / "dataset.json"), read_json(folder / "splits_final.json")
    report = description["conversion"]
    lines = [f"Wrote {folder}", description["description"], "", *_table("Folder", report["folders"]), ""]
    sizes = [f"{len(fold['train'])}/{len(fold['val'])}" for fold in folds]
    lines.append(f"Folds 0 to 4, by patient (training/validation cases): {', '.join(sizes[:FOLDS])}")
    lines += [f"Fold 5, the published split: {size}" for size in sizes[FOLDS:]]
    lines += ["", *_table("Organ", report["organs"]), ""]
    lines += [f"{finding}: {count:,}" for finding, count in report["findings"].items()]
    lines += report["notes"]
    lines += [f"{key.capitalize()}: {description[key]}" for key in ("intensities", "licence") if description.get(key)]
    if (folder / CONTACT_SHEET).exists():
        lines.append(f"See that labels sit on organs: {folder / CONTACT_SHEET}")
    if description["numTraining"]:
        workers = min(allowed_cpus(), 8)  # nnU-Net starts 8 whatever the cores, and each imports torch
        flags = f"-c 2d -np {workers} -npfp {workers} --verify_dataset_integrity"
        lines += ["", f"Next: nnUNetv2_plan_and_preprocess -d {dataset_number(folder)} {flags}"]
    return "\n".join(lines)


def _table(title: str, rows: dict[str, dict[str, float]]) -> list[str]:
    header = [column.replace("_", " ").capitalize() for column in next(iter(rows.values()))]
    cells = {title: header} | {name: [f"{value:,}" for value in row.values()] for name, row in rows.items()}
    width = max(map(len, cells))
    return [name.ljust(width) + "".join(cell.rjust(10) for cell in row) for name, row in cells.items()]
