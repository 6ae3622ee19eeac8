import csv
import json

import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_mamba.cli import main


class Study:
    """A raw dataset's labels and a folder of predictions, and the command that scores them."""

    spacing = (3.0, 0.8, 0.5)  # in the arrays' order

    def __init__(self, root, capsys):
        self.root, self.capsys = root, capsys
        self.reference, self.predictions, self.output = root / "raw" / "labelsTr", root / "predicted", root / "scores"

    @staticmethod
    def organs(*labels, shift=0):
        """A box for each label, side by side."""
        array = np.zeros((6, 20, 32), np.uint8)
        for label in labels:
            array[1:4, 3 + shift : 11 + shift, 8 * label - 7 : 8 * label - 1] = label
        return array

    def write(self, path, array, **geometry):
        image = sitk.GetImageFromArray(array, isVector=False)
        for name, value in {"Spacing": self.spacing[::-1][: array.ndim], **geometry}.items():
            getattr(image, f"Set{name}")(value)
        path.parent.mkdir(parents=True, exist_ok=True)
        sitk.WriteImage(image, path)
        return path

    def add(self, case, reference=None, prediction=None, ending=".nii.gz", **geometry):
        self.write(self.reference / f"{case}{ending}", self.organs(1, 2) if reference is None else reference)
        prediction = self.organs(1, 2, shift=2) if prediction is None else prediction
        return self.write(self.predictions / f"{case}{ending}", prediction, **geometry)

    def describe(self, labels, **more):
        (self.reference.parent / "dataset.json").write_text(json.dumps({"labels": {"background": 0} | labels, **more}))

    def run(self, *arguments, status=0):
        """What the command prints, or its error."""
        code = main(list(map(str, arguments)))
        printed = self.capsys.readouterr()
        assert code == status, printed.err
        return printed.err if status else printed.out

    def evaluate(self, *options, status=0):
        return self.run("evaluate", self.reference, self.predictions, "-o", self.output, *options, status=status)

    def refusal(self, *options):
        message = self.evaluate(*options, status=1)
        assert not self.output.exists()
        return message

    @property
    def summary(self):
        return json.loads((self.output / "summary.json").read_text())

    @property
    def rows(self):
        with (self.output / "cases.csv").open(encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file))


@pytest.fixture
def study(tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("nnUNet_preprocessed", raising=False)
    return Study(tmp_path, capsys)
