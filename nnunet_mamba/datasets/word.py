"""WORD V0.1.0."""

from functools import partial
from pathlib import Path
from typing import Unpack

from nnunet_mamba.datasets import forms
from nnunet_mamba.datasets.dataset import LPS, Case, Dataset, Scan
from nnunet_mamba.datasets.nifti import Pair, paired, read_pair, reoriented
from nnunet_mamba.datasets.published import WORD_PATIENTS, WORD_TEST
from nnunet_mamba.datasets.source import Source, open_source
from nnunet_mamba.datasets.summary import note
from nnunet_mamba.datasets.writer import Output, write_dataset
from nnunet_mamba.errors import UserError

ORGANS = (
    *("liver", "spleen", "left_kidney", "right_kidney", "stomach", "gallbladder", "esophagus", "pancreas"),
    *("duodenum", "colon", "intestine", "adrenal", "rectum", "bladder", "left_femoral_head", "right_femoral_head"),
)


def convert_word(source: str | Path, dataset_id: int = 602, **output: Unpack[Output]) -> Path:
    """Write Dataset602_WORD and return its folder."""
    with open_source(source) as download:
        return write_dataset(_dataset(download), dataset_id, source=download.root, **output)


def _dataset(source: Source) -> Dataset:
    files = source.find(forms.WORD_NIFTI, lambda match: (int(match["patient"]), bool(match["label"])))
    if not files:
        raise source.wrong_download("the unpacked WORD-V0.1.0 folder (imagesTr/word_0002.nii.gz, ...)")
    folders = {patient: Path(file.path).parent.name for (patient, is_label), file in files.items() if not is_label}
    test = {patient for patient, folder in folders.items() if folder == "imagesTs" or patient in WORD_TEST}
    # The test labels are a download of their own, so they may outnumber the images.
    training = paired({key: file for key, file in files.items() if key[0] not in test | WORD_TEST})
    pairs = training | paired({key: file for key, file in files.items() if key[0] in test}, labels_optional=True)
    if not pairs:
        raise UserError(f"{source.root} holds only WORD's test labels. Unpack them beside imagesTs of WORD-V0.1.0.")
    unlabelled = [patient for patient, pair in pairs.items() if not pair.labels]
    return Dataset(
        "WORD",
        "CT",
        ORGANS,
        [
            Case(_name(patient), _name(patient), partial(_read, pair), "Ts" if patient in test else "Tr")
            for patient, pair in pairs.items()
        ],
        description="Whole abdominal organ dataset, V0.1.0: CT with 16 organs.",
        citation="X. Luo et al., WORD: A large scale dataset, benchmark and clinical applicable study for abdominal "
        "organ segmentation from CT image, Medical Image Analysis 82, 2022.",
        licence="for research only, on its authors' terms at github.com/HiLab-git/WORD",
        validation_patients={_name(patient) for patient, folder in folders.items() if folder == "imagesVal"},
        notes=[
            *note("Absent training or validation cases", sorted(set(WORD_PATIENTS) - WORD_TEST - pairs.keys())),
            *note("Absent test cases", sorted(WORD_TEST - pairs.keys())),
            *note("Test cases without labels, which are a separate download", unlabelled),
            *note("Published test cases, moved to imagesTs", sorted(p for p in test if folders[p] != "imagesTs")),
        ],
    )


def _name(patient: int) -> str:
    return f"word_{patient:04d}"


def _read(pair: Pair) -> Scan:
    return reoriented(read_pair(pair, len(ORGANS)), LPS)
