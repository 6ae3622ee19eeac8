"""Overlaps work with threads, which start at once and share memory: NumPy, SciPy, ITK and torch release the GIL."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, Future


def submit_ahead[T, R](
    pool: Executor, work: Callable[[T], R], items: Iterable[T], ahead: int
) -> Generator[Future[R], None, None]:
    """A future for each item, in order, with at most `ahead` more submitted: that bounds the memory."""
    waiting: deque[Future[R]] = deque()
    try:
        for item in items:
            waiting.append(pool.submit(work, item))
            if len(waiting) > ahead:
                yield waiting.popleft()
        while waiting:
            yield waiting.popleft()
    finally:
        for future in waiting:
            future.cancel()
