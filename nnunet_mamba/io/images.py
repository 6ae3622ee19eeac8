"""Image reads that refuse damaged files. SimpleITK alone fills a truncated NIfTI, GIPL or BMP file with zeros."""

import math
import struct
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import imagecodecs
import numpy as np
import SimpleITK as sitk

from nnunet_mamba.errors import UserError

sitk.ProcessObject.SetGlobalWarningDisplay(False)  # ITK warns about every ACDC header, and then reads it rightly

_NIFTI = (".nii", ".nii.gz")
_OTHER_FORMATS = (".nrrd", ".mha", ".gipl", ".png", ".bmp")
# By header size (NIfTI-1, NIfTI-2): where and how dim, datatype, vox_offset, scl_slope and scl_inter are stored.
_NIFTI_FIELDS = {348: ("40x8h", "70xh", "108x3f"), 540: ("16x8q", "12xh", "168xq2d")}
_NIFTI_TYPE_BYTES = {4: 2, 8: 4, 16: 4, 32: 8, 64: 8, 128: 3, 512: 2, 768: 4, 1024: 8, 1280: 8, 1792: 16, 2304: 4}
_GIPL_HEADER_BYTES = 256
_BEST_GZIP_RATIO = 1032
_TRAILING_BYTES = 2**20


class _Voxels(NamedTuple):
    data: np.ndarray  # bytes, as stored
    need_decoding: bool  # scaled, or in the other byte order


def check_intact(path: Path) -> None:
    """Raise `UserError` if the file is missing, empty or truncated, or if its checksum is wrong."""
    _check_present(path)
    if path.name.lower().endswith(_NIFTI):
        _nifti_voxels(path)
    elif path.name.lower().endswith(_OTHER_FORMATS):
        read_image(path)


def read_image(path: Path) -> sitk.Image:
    """The voxels and geometry that `sitk.ReadImage` gives, or `UserError` for a damaged or foreign file."""
    _check_present(path)
    voxels = _nifti_voxels(path) if path.name.lower().endswith(_NIFTI) else None
    with _named_errors(path):
        reader = sitk.ImageFileReader()
        reader.SetFileName(str(path))
        if voxels and not voxels.need_decoding:
            reader.ReadImageInformation()
            if reader.GetNumberOfComponents() == 1:
                return _assemble(voxels.data, reader)
        image = reader.Execute()
    if path.suffix.lower() == ".gipl":
        _check_length(path, path.stat().st_size, _GIPL_HEADER_BYTES + sitk.GetArrayViewFromImage(image).nbytes)
    elif path.suffix.lower() == ".bmp":
        _check_length(path, path.stat().st_size, int(np.fromfile(path, "<u4", count=1, offset=2)[0]))
    return image


def _assemble(data: np.ndarray, header: sitk.ImageFileReader) -> sitk.Image:
    """Reuse the bytes that the check unpacked: libdeflate is also several times faster than ITK's own reader."""
    sample = sitk.Image(1, 1, header.GetPixelID())
    array = data.view(sitk.GetArrayViewFromImage(sample).dtype).reshape(header.GetSize()[::-1])
    if array.dtype.kind == "f" and not (finite := np.isfinite(array)).all():
        array = np.where(finite, array, 0)  # as ITK's NIfTI reader does
    image = sitk.GetImageFromArray(array, isVector=False)
    image.SetSpacing(header.GetSpacing())
    image.SetOrigin(header.GetOrigin())
    image.SetDirection(header.GetDirection())
    return image


def _nifti_voxels(path: Path) -> _Voxels:
    content = np.memmap(path, np.uint8, "r").view(np.ndarray)
    packed = content[:2].tobytes() == b"\x1f\x8b"
    with _named_errors(path):
        start = content[: 2**16].tobytes()
        header = zlib.decompressobj(wbits=31).decompress(start, max(_NIFTI_FIELDS)) if packed else start
        little_endian = header[0:1] != b"\0"
        fields = _NIFTI_FIELDS.get(int.from_bytes(header[:4], "little" if little_endian else "big"))
        if not fields:
            raise UserError(f"{path} is not a NIfTI image, or is truncated within its header.")
        order = "<" if little_endian else ">"
        (rank, *sizes), (kind,), (offset, slope, shift) = (struct.unpack_from(order + f, header) for f in fields)
        offset = max(int(offset), min(_NIFTI_FIELDS))
        end = offset + math.prod(max(size, 1) for size in sizes[:rank]) * _NIFTI_TYPE_BYTES.get(kind, 1)
        if packed:  # a header may promise more than any gzip stream of this length could hold
            room = min(end, len(content) * _BEST_GZIP_RATIO) + _TRAILING_BYTES
            content = imagecodecs.gzip_decode(content, out=np.empty(room, np.uint8))
    _check_length(path, len(content), end)
    scaled = (math.isfinite(slope) and slope not in (0, 1)) or (math.isfinite(shift) and shift != 0)
    return _Voxels(content[offset:end], scaled or little_endian != (sys.byteorder == "little"))


def _check_present(path: Path) -> None:
    if not path.is_file():
        raise UserError(f"{path} is a folder, not an image." if path.is_dir() else f"{path} is missing.")
    if path.stat().st_size == 0:
        raise UserError(f"{path} is empty. Copy or download it again.")


def _check_length(path: Path, length: int, expected: int) -> None:
    if length < expected:
        raise UserError(f"{path} is truncated: it holds {length:,} of {expected:,} bytes. Copy or download it again.")


@contextmanager
def _named_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (imagecodecs.DeflateError, zlib.error, struct.error, ValueError, OverflowError) as error:
        raise UserError(f"{path} is truncated or damaged. Copy or download it again.") from error
    except MemoryError as error:
        raise UserError(f"{path} unpacks to more than this machine's memory.") from error
    except RuntimeError as error:
        cause = str(error).strip().splitlines()[-1].removeprefix("sitk::ERROR: ")
        raise UserError(f"{path} is truncated, damaged or not an image that SimpleITK reads: {cause}") from error
