"""Scores of predicted masks against references, and comparisons between methods."""

from nnunet_mamba.evaluation.comparison import Comparison, compare
from nnunet_mamba.evaluation.metrics import Score, score_masks
from nnunet_mamba.evaluation.results import Result
from nnunet_mamba.evaluation.scoring import evaluate

__all__ = ["Comparison", "Result", "Score", "compare", "evaluate", "score_masks"]
