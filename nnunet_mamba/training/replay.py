"""Replays a step's forward and backward pass as one CUDA graph. Launched one by one, its kernels leave a card idle."""

from collections.abc import Callable

import torch
from torch import Tensor

_REHEARSALS = 2  # kernels are compiled and chosen in these, which a recording cannot do


class Replay:
    """Calls `work(*inputs)`, which must launch the same kernels each time and never wait for the card."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, torch.cuda.Stream(device)
        self.calls = 0
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, work: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        self.calls += 1
        if self.calls <= _REHEARSALS:
            return self._rehearse(work, inputs)
        if self.calls == _REHEARSALS + 1 and self._has_room():
            self.inputs, self.graph = [tensor.clone() for tensor in inputs], torch.cuda.CUDAGraph()
            # The data loader's thread goes on pinning memory meanwhile.
            with torch.cuda.graph(self.graph, stream=self.stream, capture_error_mode="thread_local"):
                self.output = work(*self.inputs)
        if self.graph is None:
            return work(*inputs)
        for recorded, tensor in zip(self.inputs, inputs, strict=True):
            recorded.copy_(tensor)
        self.graph.replay()
        return self.output

    def _rehearse(self, work: Callable[..., Tensor], inputs: tuple[Tensor, ...]) -> Tensor:
        torch.cuda.synchronize(self.device)
        with torch.cuda.stream(self.stream):
            output = work(*inputs)
        self.stream.synchronize()
        self.peak = torch.cuda.max_memory_allocated(self.device)
        torch.cuda.reset_peak_memory_stats(self.device)  # the first call's includes cuDNN's trials
        return output

    def _has_room(self) -> bool:
        """A graph keeps its memory to itself, so validation needs room beside it."""
        torch.cuda.empty_cache()
        return 2 * self.peak < torch.cuda.mem_get_info(self.device)[0] + torch.cuda.memory_reserved(self.device)
