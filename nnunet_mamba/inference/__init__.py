"""Prediction. `from nnunet_mamba.inference import Predictor` imports torch and nnU-Net; the package alone does not."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nnunet_mamba.inference.predictor import Predictor

__all__ = ["Predictor"]


def __getattr__(name: str) -> Any:
    if name != "Predictor":
        raise AttributeError(name)
    from nnunet_mamba.inference.predictor import Predictor

    return Predictor
