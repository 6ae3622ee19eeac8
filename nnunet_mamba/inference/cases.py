"""Groups a folder's image files into cases, by nnU-Net's naming: CASE_0000, CASE_0001, ... for the channels."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nnunet_mamba.errors import UserError


@dataclass
class Case:
    name: str
    files: list[Path]  # by channel
    channels: list[int | None]  # None: the name has no channel number

    def check_channels(self, expected: int) -> None:
        """One file may hold several channels, so too few files show only after reading."""
        if self.channels == [None] or (self.channels == list(range(len(self.files))) and len(self.files) <= expected):
            return
        wanted = ", ".join(f"{self.name}_{channel:04d}" for channel in range(expected))
        raise UserError(
            f"{', '.join(map(str, self.files))}: the model takes {expected} input channel(s), from {wanted}. "
            "If these are separate scans, give each its own name, followed by _0000."
        )


def _image_files(source: Path, endings: Sequence[str]) -> dict[Path, str]:
    """The images in a folder, or one image, each with its name less the ending. Hidden files are not images."""
    paths = sorted(path for path in source.iterdir() if not path.name.startswith(".")) if source.is_dir() else [source]
    pattern = re.compile(f"(.+?)({'|'.join(map(re.escape, endings))})", re.IGNORECASE | re.DOTALL)
    stems = {path: match[1] for path in paths if (match := pattern.fullmatch(path.name))}
    if not stems:
        raise UserError(f"{source} has no image that this model reads: {', '.join(endings)}. Subfolders are left out.")
    return stems


def find_cases(source: Path, endings: Sequence[str], channels: int) -> list[Case]:
    stems = _image_files(source, endings)
    first_channels = {stem.removesuffix("_0000") for stem in stems.values() if stem.endswith("_0000")}
    cases: dict[str, Case] = {}
    for path, stem in stems.items():
        numbered = re.fullmatch(r"(.+)_(\d{4})", stem, re.DOTALL)
        # To a one-channel model, word_0014 is a scan's whole name, unless there is a word_0000 too.
        if numbered and (channels > 1 or numbered[1] in first_channels):
            name, channel = numbered[1], int(numbered[2])
        else:
            name, channel = stem, None
        case = cases.setdefault(name, Case(name, [], []))
        case.files.append(path)
        case.channels.append(channel)
    return [cases[name] for name in sorted(cases)]
