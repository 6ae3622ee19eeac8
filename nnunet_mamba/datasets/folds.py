"""The content of splits_final.json."""

from collections.abc import Collection

from nnunet_mamba.datasets.dataset import Dataset

FOLDS = 5


def make_folds(dataset: Dataset) -> list[dict[str, list[str]]]:
    """Five folds by patient, then the published split if it has cases on both sides.

    Patients are dealt out in turn, which balances ACDC's diagnoses: they come in blocks of twenty. Under five
    patients, folds repeat, because nnU-Net replaces a fold that the file lacks by a random split of cases.
    """
    cases = sorted((case for case in dataset.cases if case.part == "Tr"), key=lambda case: case.name)
    patients = list(dict.fromkeys(case.patient for case in cases))

    def fold(held_out: Collection[str]) -> dict[str, list[str]]:
        return {
            "train": [case.name for case in cases if case.patient not in held_out],
            "val": [case.name for case in cases if case.patient in held_out],
        }

    folds = [fold(patients[index % len(patients) :: FOLDS] if len(patients) > 1 else ()) for index in range(FOLDS)]
    published = fold(dataset.validation_patients)
    return [*folds, published] if all(published.values()) else folds
