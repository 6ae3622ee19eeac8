import json
from contextlib import contextmanager

import pytest
import SimpleITK as sitk

from nnunet_mamba.errors import UserError


class Converted:
    """A written dataset, read as nnU-Net reads it."""

    def __init__(self, folder):
        self.folder = folder
        self.json = json.loads((folder / "dataset.json").read_text())
        self.folds = json.loads((folder / "splits_final.json").read_text())
        self.notes = "\n".join(self.json["conversion"]["notes"])
        self.findings = self.json["conversion"]["findings"]

    def names(self, subfolder):
        return sorted(path.name.split(".")[0].removesuffix("_0000") for path in self.folder.glob(f"{subfolder}/*"))

    def volume(self, name):
        (path,) = self.folder.glob(f"*/{name}.nii.gz")
        return sitk.ReadImage(path)

    def array(self, name):
        return sitk.GetArrayFromImage(self.volume(name))

    def content(self):
        return {path.relative_to(self.folder): path.read_bytes() for path in self.folder.rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def raw(tmp_path, monkeypatch):
    for variable in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"):
        monkeypatch.setenv(variable, str(tmp_path / variable))
    return tmp_path / "nnUNet_raw"


@pytest.fixture
def source(tmp_path):
    return tmp_path / "données 肝" / "my download"


@pytest.fixture
def converted():
    return Converted


@pytest.fixture
def refused(raw):
    """`with refused(pattern)`: the conversion fails with that message and leaves nothing behind."""

    @contextmanager
    def expect(pattern):
        before = set(raw.rglob("*"))
        with pytest.raises(UserError, match=pattern):
            yield
        assert set(raw.rglob("*")) == before

    return expect
