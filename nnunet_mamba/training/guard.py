"""The optimiser's step, taken only if the batch gave finite values on every rank."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn

MAX_GRADIENT_NORM = 12  # as in nnU-Net


class GuardedStep:
    def __init__(self, network: nn.Module, optimizer: torch.optim.Optimizer, scaler: torch.GradScaler | None) -> None:
        self.optimizer, self.scaler = optimizer, scaler
        self.parameters = list(network.parameters())
        # A forward pass alone moves the running statistics, whatever the class of the layer that keeps them.
        buffers = [buffer.view(-1) for buffer in network.buffers()]
        self.statistics = [buffer for buffer in buffers if buffer.is_floating_point()]
        self.counters = [buffer for buffer in buffers if not buffer.is_floating_point()]

    def __call__(self, compute_loss: Callable[[], Tensor]) -> float | None:
        """The loss; or None for a bad batch, which has then changed nothing."""
        before = [(buffers, torch.cat(buffers)) for buffers in (self.statistics, self.counters) if buffers]
        self.optimizer.zero_grad(set_to_none=True)
        loss = compute_loss()
        (self.scaler.scale(loss) if self.scaler else loss).backward()
        if self.scaler:
            self.scaler.unscale_(self.optimizer)
        norm = nn.utils.get_total_norm([p.grad for p in self.parameters if p.grad is not None])

        forward = torch.cat([loss.detach().view(1), *self.statistics])
        report = torch.stack([loss.detach(), norm, forward.isfinite().all().logical_not()])
        if dist.is_initialized():
            dist.all_reduce(report)
            report /= dist.get_world_size()
        value, gradient_norm, bad_forward = report.tolist()  # the step's one wait for the device

        finite_gradients = gradient_norm < float("inf")
        # A scaler finds its scale by overflowing. Once the scale is down to 1, it is no longer the cause.
        if bad_forward or not (finite_gradients or (self.scaler and self.scaler.get_scale() > 1)):
            for buffers, values in before:
                for buffer, saved in zip(buffers, values.split([len(buffer) for buffer in buffers]), strict=True):
                    buffer.copy_(saved)
            if self.scaler:
                self.scaler.update(self.scaler.get_scale())
            return None
        if finite_gradients:
            if gradient_norm > MAX_GRADIENT_NORM:
                nn.utils.clip_grads_with_norm_(self.parameters, MAX_GRADIENT_NORM, norm)
            self.optimizer.step()
        if self.scaler:
            self.scaler.update()
        return value
