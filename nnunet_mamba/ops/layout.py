"""The one form in which every back end receives a scan."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

CHUNK = 32  # tokens between saved states
LANES = 16  # channels that a kernel takes at once
MIN_STATE = 8


class Sizes(NamedTuple):
    batch: int
    length: int
    directions: int
    channels: int
    state: int
    rank: int

    @property
    def chunks(self) -> int:
        return (self.length + CHUNK - 1) // CHUNK


class Operands(NamedTuple):
    """A scan's inputs, or their gradients. Channels are a multiple of LANES; state is a power of two from MIN_STATE."""

    u: Tensor  # (batch, *grid, channels)
    delta: Tensor  # like u; or empty, if the steps come from the code
    coefficients: Tensor  # (batch, *grid, directions, rank + 2 state): code, B, C
    modulation: Tensor  # (batch, *grid, 2), float32: step scale, input gain
    parameters: Tensor  # (directions, channels, state + 2 + rank), float32: A, D, step bias, step weight

    @property
    def sizes(self) -> Sizes:
        batch, *grid, directions, width = self.coefficients.shape
        _, channels, columns = self.parameters.shape
        state = width - columns + 2
        return Sizes(batch, math.prod(grid), directions, channels, state, width - 2 * state)

    @property
    def has_delta(self) -> bool:
        return self.delta.ndim > 1

    @property
    def strides(self) -> list[int]:
        """For each rotation of the axes, the distance in the grid between tokens that the scan takes in turn.

        Rotating the axes transposes the grid, seen as a matrix with rows of this length.
        """
        grid = self.u.shape[1:-1]
        return [math.prod(grid[axis:]) if axis else 1 for axis in range(len(grid))]

    def order(self, direction: int) -> Tensor:
        """The flat grid positions of a direction's tokens."""
        positions = torch.arange(self.sizes.length, device=self.u.device)
        positions = positions.view(-1, self.strides[direction // 2]).T.flatten()
        return positions.flip(0) if direction % 2 else positions

    def states_shape(self, save: bool) -> tuple[int, ...]:
        """Room for the state at the start of each chunk. Each back end fills it in its own way."""
        sizes = self.sizes
        return sizes.batch, sizes.directions, sizes.chunks if save else 0, sizes.channels * sizes.state
