"""Turns SIGTERM and Ctrl-C into a request that the training loop answers between two steps."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist


class Interrupted(Exception):
    def __init__(self, number: int) -> None:
        self.signal = signal.Signals(number)


class StopRequest:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.received = 0

    @contextmanager
    def listening(self) -> Iterator[None]:
        def note(number: int, _frame: object) -> None:
            self.received = number

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        earlier = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    def check(self) -> None:
        """Raises on all ranks together if any of them got a signal."""
        number = self.received
        if dist.is_initialized():
            votes = torch.tensor(number, device=self.device)
            dist.all_reduce(votes, dist.ReduceOp.MAX)
            number = int(votes)
        if number:
            raise Interrupted(number)
