import base64
import io
import re

import numpy as np
from PIL import Image

from nnunet_mamba.io.overlay import label_colour


def pictures(study):
    """The first picture of each kind."""
    found = re.findall(r'src="data:image/png;base64,([^"]+)" alt="(\w+)', (study.output / "report.html").read_text())
    return {kind: np.asarray(Image.open(io.BytesIO(base64.b64decode(data)))) for data, kind in reversed(found)}


def test_the_page_stands_alone_and_shows_the_worst_median_and_best(study):
    for case, shift in {"a": 1, "b": 6, "c": 0, "d": 4, "<img onerror=x>": 2}.items():
        study.add(case, prediction=study.organs(1, 2, shift=shift))
    study.describe({"<script>x</script>": 1, 'a" onclick="x': 2})
    study.evaluate()
    page = (study.output / "report.html").read_text()
    assert re.findall(r"<h3>(\w+): (.*), mean Dice (.*)%", page) == [
        ("Worst", "b", "25.00"),
        ("Median", "&lt;img onerror=x&gt;", "75.00"),
        ("Best", "c", "100.00"),
    ]
    assert "<p>predicted: default protocol, 5 cases" in page
    assert page.count("<circle") == 2 * 2 * 5
    assert not re.search(r'<script|<img onerror|" onclick|href=|src="(?!data:)|url\(', page)


def test_masks_are_drawn_to_scale_on_the_images_and_only_if_given(study):
    study.add("a", study.organs(1), study.organs(1, shift=4))
    images = study.root / "raw" / "imagesTr"
    study.write(images / "a_0000.nii.gz", np.indices((6, 20, 32))[2].astype(np.float32))
    study.evaluate()
    plain = pictures(study)
    rows, columns = np.nonzero((plain["Reference"] == label_colour(1)).all(axis=2))
    assert abs(np.ptp(rows) / np.ptp(columns) - 8 * 0.8 / (6 * 0.5)) < 0.05
    missed, excess = (np.nonzero((plain["Mistakes"] == label_colour(kind)).all(axis=2))[0] for kind in (6, 7))
    assert missed.max() < excess.min()
    assert not plain["Reference"][-1].any()
    study.evaluate("--images", images)
    assert pictures(study)["Reference"][-1, -1].tolist() == [255, 255, 255]


def test_missing_and_mismatched_images_are_named(study):
    study.add("a")
    images = study.root / "images"
    images.mkdir()
    assert "no image for a" in study.refusal("--images", images)
    study.write(images / "a.nii.gz", study.organs()[:3])
    assert "a.nii.gz has shape" in study.refusal("--images", images)


def test_ct_is_shown_in_a_soft_tissue_window_and_front_up(study):
    scan = np.full((6, 20, 32), 40, np.int16)
    scan[:, :2], scan[..., :1] = -1000, 1000
    flipped = {"Direction": (1, 0, 0, 0, -1, 0, 0, 0, 1)}
    for folder in (study.reference, study.predictions):
        study.write(folder / "a.nii.gz", study.organs(1), **flipped)
    study.write(study.root / "images" / "a_0000.nii.gz", scan, **flipped)
    study.evaluate("--images", study.root / "images")
    assert pictures(study)["Reference"][[0, -1], -1, 0].tolist() == [128, 0]
