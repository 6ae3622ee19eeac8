"""The optimiser and its schedule."""

import math
from dataclasses import dataclass

import torch
from torch import nn

from nnunet_mamba.settings import Settings
from nnunet_mamba.training.muon import Muon

_STATE_SPACE = ("log_decay", "skip", "step_bias")  # decay would pull a scan's memory and step towards arbitrary values


def make_optimizer(network: nn.Module, name: str, learning_rate: float, weight_decay: float) -> torch.optim.Optimizer:
    decayed: list[nn.Parameter] = []
    exempt: list[nn.Parameter] = []
    matrices: list[nn.Parameter] = []
    for key, parameter in network.named_parameters():
        if name == "muon" and key.endswith(".weight") and _mixes_features(key, parameter):
            matrices.append(parameter)
        else:
            (exempt if parameter.ndim == 0 or key.endswith(_STATE_SPACE) else decayed).append(parameter)
    groups = [{"params": decayed, "weight_decay": weight_decay}, {"params": exempt, "weight_decay": 0.0}]
    if name == "sgd":
        return torch.optim.SGD(groups, learning_rate, momentum=0.9, fused=True)
    if name == "muon":
        return Muon(matrices, groups, learning_rate, weight_decay)
    return torch.optim.AdamW(groups, learning_rate, fused=True)


def _mixes_features(key: str, weight: nn.Parameter) -> bool:
    """Not so a depthwise filter, a stem or a head."""
    return weight.ndim > 1 and min(weight.shape[:2]) >= 8 and ".seg_layers." not in key


@dataclass
class Schedule:
    """Sets the learning rate at every step. It keeps no state, so resuming needs none."""

    optimizer: torch.optim.Optimizer
    settings: Settings
    peak: float
    epochs: int
    iterations_per_epoch: int

    def step(self, epoch: int, iteration: int = 0) -> None:
        step, steps = epoch * self.iterations_per_epoch + iteration, self.epochs * self.iterations_per_epoch
        progress = step / steps
        decay = (
            (1 - progress) ** 0.9 if self.settings.schedule == "polynomial" else math.cos(progress * math.pi / 2) ** 2
        )
        warmup = min(1, (step + 1) / (min(self.settings.warmup_steps, steps // 10) + 1))
        for group in self.optimizer.param_groups:
            group["lr"] = self.peak * decay * warmup
