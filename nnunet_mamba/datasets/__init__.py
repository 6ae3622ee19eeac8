"""Converters from public downloads to nnU-Net's raw format: one reader a form, one writer."""

from nnunet_mamba.datasets.acdc import convert_acdc
from nnunet_mamba.datasets.dataset import Case, Dataset, Scan
from nnunet_mamba.datasets.summary import summarise
from nnunet_mamba.datasets.synapse import convert_synapse
from nnunet_mamba.datasets.uw_madison import convert_uw_madison
from nnunet_mamba.datasets.word import convert_word
from nnunet_mamba.datasets.writer import write_dataset

__all__ = [
    "Case",
    "Dataset",
    "Scan",
    "convert_acdc",
    "convert_synapse",
    "convert_uw_madison",
    "convert_word",
    "summarise",
    "write_dataset",
]
