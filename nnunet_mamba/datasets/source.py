"""The files of a download, read in place whether it is a folder or a zip."""

import io
import os
import re
import shutil
import tempfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO

from nnunet_mamba.datasets.forms import MISTAKEN_SOURCES
from nnunet_mamba.errors import UserError

MAX_FILES = 1_000_000
MAX_FILE_BYTES = 4 * 2**30
MAX_ZIP_BYTES = 100 * 2**30

_LITTER = re.compile(r"\.|__MACOSX$")
_NNUNET_DATASET = re.compile(r"Dataset\d{3}_")  # earlier output, whose names look like a download's


@dataclass(frozen=True)
class SourceFile:
    path: str  # with forward slashes; for a zip's entry, the zip's path and then the entry's
    member: tuple[zipfile.ZipFile, zipfile.ZipInfo] | None = None

    def __str__(self) -> str:
        return self.path

    @property
    def size(self) -> int:
        return self.member[1].file_size if self.member else Path(self.path).stat().st_size

    def read_bytes(self) -> bytes:
        with self._open() as stream:
            return stream.read(self.size)

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        """For libraries that want a path. A zip's entry is unpacked for the while, but errors name the entry."""
        if not self.member:
            yield Path(self.path)
            return
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, PurePosixPath(self.path).name)
            with self._open() as stream, copy.open("wb") as target:
                shutil.copyfileobj(stream, target)
            try:
                yield copy
            except UserError as error:
                raise UserError(str(error).replace(str(copy), self.path)) from error

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        if self.size > MAX_FILE_BYTES:
            raise UserError(f"{self} holds more than the limit of {MAX_FILE_BYTES >> 30} GiB a file.")
        try:
            with self.member[0].open(self.member[1]) if self.member else io.FileIO(self.path) as stream:
                yield stream
        except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
            raise UserError(f"{self} cannot be unpacked ({error}). Download it again, or unpack it first.") from error


@dataclass(frozen=True)
class Source:
    root: Path
    files: Sequence[SourceFile]

    def find[Key: Hashable](self, pattern: re.Pattern, key: Callable[[re.Match], Key]) -> dict[Key, SourceFile]:
        """The files that match, each under the key made from its match."""
        copies = defaultdict(list)
        for file in self.files:
            if match := pattern.search(file.path):
                copies[key(match)].append(file)
        return {name: _the_one(files) for name, files in copies.items()}

    def wrong_download(self, wanted: str) -> UserError:
        for pattern, content in MISTAKEN_SOURCES.items():
            if any(pattern.search(file.path) for file in self.files):
                return UserError(f"{self.root} holds {content}. This converter needs {wanted}.")
        return UserError(f"{self.root} holds no file of this dataset. This converter needs {wanted}.")


@contextmanager
def open_source(location: str | Path) -> Iterator[Source]:
    root = Path(location).expanduser().resolve()
    if root.is_dir():
        yield _source(root, _folder_files(root))
        return
    if not root.exists():
        raise UserError(f"{root} does not exist.")
    try:
        archive = zipfile.ZipFile(root)
    except zipfile.BadZipFile as error:
        raise UserError(f"{root} is neither a folder nor a whole zip file. Was the download cut short?") from error
    with archive:
        yield _source(root, _zip_files(root, archive))


def _source(root: Path, files: Iterator[SourceFile]) -> Source:
    listed = list(islice(files, MAX_FILES + 1))
    if len(listed) > MAX_FILES:
        raise UserError(f"{root} holds more than the limit of {MAX_FILES:,} files. Name the dataset's own folder.")
    return Source(root, sorted(listed, key=str))


def _folder_files(root: Path) -> Iterator[SourceFile]:
    seen = set()
    for folder, subfolders, names in os.walk(root, followlinks=True):
        if (real := Path(folder).resolve()) in seen:  # a link back up, or a second way in
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(name for name in subfolders if not (_LITTER.match(name) or _NNUNET_DATASET.match(name)))
        prefix = Path(folder).as_posix()
        yield from (SourceFile(f"{prefix}/{name}") for name in names if not _LITTER.match(name))


def _zip_files(root: Path, archive: zipfile.ZipFile) -> Iterator[SourceFile]:
    total = 0
    for entry in archive.infolist():
        name = PureWindowsPath(entry.filename)  # takes either kind of slash
        total += entry.file_size
        if entry.flag_bits & 1:
            raise UserError(f"{root} is encrypted. Unpack it with its password (`7z x FILE`) and name the folder.")
        if name.anchor or ".." in name.parts:
            raise UserError(f"{root} has an entry that leaves its folder: {entry.filename!r}.")
        if entry.file_size > MAX_FILE_BYTES or total > MAX_ZIP_BYTES:
            limit = f"{MAX_FILE_BYTES >> 30} GiB a file and {MAX_ZIP_BYTES >> 30} GiB in all"
            raise UserError(f"{root} unpacks past the limit of {limit}, at {entry.filename!r}.")
        if not entry.is_dir() and not any(map(_LITTER.match, name.parts)):
            yield SourceFile(f"{root.as_posix()}/{name.as_posix()}", (archive, entry))


def _the_one(copies: list[SourceFile]) -> SourceFile:
    """Empty placeholders, and a `.nii` unpacked beside its `.nii.gz`, are not second copies."""
    if len(copies) > 1:
        filled = [file for file in copies if file.size] or copies[:1]
        paths = {file.path for file in filled}
        copies = [file for file in filled if f"{file.path}.gz" not in paths]
    if len(copies) > 1:
        raise UserError(f"{copies[0]} and {copies[1]} claim to be the same file. Name a folder that holds only one.")
    return copies[0]
