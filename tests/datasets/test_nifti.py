import gzip

import numpy as np
import pytest
from generated_downloads import phantom, save_nifti, write_btcv, zipped

from nnunet_mamba.datasets import convert_synapse

LABELS = phantom((32, 28, 12))[1]


def cut_unpacked(path):
    path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes())[:-1])
    path.unlink()


@pytest.mark.parametrize(
    ("kind", "damage", "cause"),
    [
        ("img", lambda path: path.write_bytes(path.read_bytes()[:-99]), "img0006.nii.gz is truncated"),
        ("img", cut_unpacked, "img0006.nii is truncated"),
        ("label", lambda path: path.write_bytes(b""), "label0006.nii.gz is empty"),
        ("label", lambda path: path.unlink(), "img0006.nii.gz has no label file"),
        ("img", lambda path: path.unlink(), "label0006.nii.gz has no image"),
        ("img", lambda path: save_nifti(path, np.stack([LABELS] * 2, -1)), "img0006.nii.gz is not a 3D image"),
        ("label", lambda path: save_nifti(path, LABELS[..., 1:]), "label0006.nii.gz disagree in size"),
        ("label", lambda path: save_nifti(path, LABELS, (-0.8, 0.8, 5)), "label0006.nii.gz disagree in spacing"),
        ("label", lambda path: save_nifti(path, LABELS, (0.8, 0.8, 3)), "label0006.nii.gz disagree in direction"),
        ("label", lambda path: save_nifti(path, LABELS, origin=(0, 9, 0)), "label0006.nii.gz disagree in origin"),
        ("label", lambda path: save_nifti(path, LABELS * np.int16(256)), "label0006.nii.gz .* label value 256"),
        ("label", lambda path: save_nifti(path, LABELS - np.int16(1)), "label0006.nii.gz .* label value -1"),
        ("label", lambda path: save_nifti(path, LABELS / 2), "label0006.nii.gz .* label value 0.5"),
    ],
)
@pytest.mark.parametrize("packed", [False, True])
def test_bad_pair_is_refused_by_its_name_in_the_source(source, refused, kind, damage, cause, packed):
    damage(write_btcv(source, [5, 6]) / f"RawData/Training/{kind}/{kind}0006.nii.gz")
    with refused(f"my download/RawData/Training/.*{cause}"):
        convert_synapse(zipped(source) if packed else source)
