"""The scan in PyTorch operations, for any device. It holds the states of one slab of tokens at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nnunet_mamba.ops.layout import CHUNK, Operands

SLAB_STATES = 2**23  # enough to keep a GPU busy; the backward pass holds about six such tensors


def _recurrence(decay: Tensor, drive: Tensor) -> Tensor:
    """hₜ = decayₜ·hₜ₋₁ + driveₜ along axis 1, written over `drive`. Merging neighbours halves the length."""
    length = drive.shape[1]
    if length > 1:
        even, odd = slice(0, length - 1, 2), slice(1, None, 2)
        _recurrence(decay[:, odd] * decay[:, even], drive[:, odd].addcmul_(decay[:, odd], drive[:, even]))
        drive[:, 2::2].addcmul_(decay[:, 2::2], drive[:, 1:-1:2])
    return drive


def _tokens(tensor: Tensor, operands: Operands) -> Tensor:
    return tensor.flatten(1, operands.u.ndim - 2)


def _slabs(operands: Operands, direction: int) -> list[tuple[int, Tensor]]:
    """The first chunk and the positions of each slab."""
    sizes = operands.sizes
    chunks = max(1, SLAB_STATES // (sizes.batch * CHUNK * sizes.channels * sizes.state))
    return [(i * chunks, positions) for i, positions in enumerate(operands.order(direction).split(chunks * CHUNK))]


class _Slab:
    """One direction's scan over some positions, from the state `start`. States are (batch, token, channel, state)."""

    def __init__(self, operands: Operands, direction: int, positions: Tensor, start: Tensor) -> None:
        def gather(tensor: Tensor) -> Tensor:
            return _tokens(tensor, operands).index_select(1, positions).float()

        *_, state, rank = operands.sizes
        self.u = gather(operands.u)
        self.code, self.B, self.C = gather(operands.coefficients[..., direction, :]).split([rank, state, state], -1)
        self.scale, self.gain = gather(operands.modulation).split(1, -1)
        self.A, D, bias, self.weight = operands.parameters[direction].split([state, 1, 1, rank], -1)
        self.D = D[:, 0]
        self.logit = None if operands.has_delta else self.code @ self.weight.T + bias.T
        self.step = gather(operands.delta) if self.logit is None else F.softplus(self.logit)
        self.delta = self.step * self.scale
        self.drive = self.delta * self.u * self.gain
        self.decay = (self.delta[..., None] * self.A).exp_()
        self.start = start.view(-1, *self.A.shape)
        inflow = self.drive[..., None] * self.B[:, :, None]
        inflow[:, 0].addcmul_(self.decay[:, 0], self.start)
        self.h = _recurrence(self.decay, inflow)

    def output(self) -> Tensor:
        return (self.h * self.C[:, :, None]).sum(-1) + self.D * self.u

    def gradients(self, dy: Tensor, d_end: Tensor) -> tuple[Operands, Tensor]:
        """The slab's share of each gradient, and the gradient of `start`, given that of its last state."""
        inflow = dy.flip(1)[..., None] * self.C.flip(1)[:, :, None]
        inflow[:, 0] += d_end
        dh = _recurrence(self.decay.flip(1).roll(1, 1), inflow).flip(1)
        d_exponent = torch.cat([self.start[:, None], self.h[:, :-1]], 1).mul_(self.decay).mul_(dh)
        d_drive = (dh * self.B[:, :, None]).sum(-1)
        d_delta = (d_exponent * self.A).sum(-1) + d_drive * self.u * self.gain
        d_step = d_delta * self.scale
        d_logit = torch.zeros_like(d_step) if self.logit is None else d_step * self.logit.sigmoid()
        dB, dC = (dh * self.drive[..., None]).sum(2), (self.h * dy[..., None]).sum(2)
        d_parameters = [
            d_exponent.mul_(self.delta[..., None]).sum((0, 1)),
            torch.stack([dy * self.u, d_logit], -1).sum((0, 1)),
            d_logit.flatten(0, 1).T @ self.code.flatten(0, 1),
        ]
        shares = Operands(
            u=d_drive * self.delta * self.gain + dy * self.D,
            delta=d_step,
            coefficients=torch.cat([d_logit @ self.weight, dB, dC], -1),
            modulation=torch.stack([d_delta * self.step, d_drive * self.delta * self.u], -1).sum(2),
            parameters=torch.cat(d_parameters, -1),
        )
        return shares, dh[:, 0] * self.decay[:, 0]


def forward(operands: Operands, save: bool) -> tuple[Tensor, Tensor]:
    sizes = operands.sizes
    y, states = (operands.parameters.new_zeros(shape) for shape in (operands.u.shape, operands.states_shape(save)))
    with torch.autocast(y.device.type, enabled=False):
        for direction in range(sizes.directions):
            start = y.new_zeros(sizes.batch, states.shape[-1])
            for chunk, positions in _slabs(operands, direction):
                if save:
                    states[:, direction, chunk] = start
                slab = _Slab(operands, direction, positions, start)
                _tokens(y, operands).index_add_(1, positions, slab.output())
                start = slab.h[:, -1].flatten(1).clone()
                del slab
    return y, states


def backward(operands: Operands, states: Tensor, dy: Tensor) -> Operands:
    sums = Operands(*(states.new_zeros(operand.shape) for operand in operands))
    dy = _tokens(dy, operands)
    with torch.autocast(dy.device.type, enabled=False):
        for direction in range(operands.sizes.directions):
            d_end = dy.new_zeros(())
            for chunk, positions in reversed(_slabs(operands, direction)):
                start, slab_dy = states[:, direction, chunk], dy.index_select(1, positions)
                shares, d_end = _Slab(operands, direction, positions, start).gradients(slab_dy, d_end)
                _tokens(sums.u, operands).index_add_(1, positions, shares.u)
                _tokens(sums.coefficients, operands)[:, :, direction].index_add_(1, positions, shares.coefficients)
                _tokens(sums.modulation, operands).index_add_(1, positions, shares.modulation)
                sums.parameters[direction] += shares.parameters
                if operands.has_delta:
                    sums.delta.index_add_(1, positions, shares.delta)
    return sums
