"""The exception for mistakes that a user can mend."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class UserError(ValueError):
    """Its message names the file or setting, the cause and the remedy. Commands print it without a traceback."""


class _FatalUserError(SystemExit, UserError):
    """Uncaught, Python prints only its message and exits with status 1."""


@contextmanager
def plain_errors() -> Iterator[None]:
    """For code that runs under nnU-Net's commands, which would bury the message below a traceback."""
    try:
        yield
    except _FatalUserError:
        raise
    except (UserError, OSError) as error:
        raise _FatalUserError(f"error: {error}") from error


def listing(items: Iterable[object], most: int = 10) -> str:
    """Names for a message."""
    texts = list(map(str, items))
    return ", ".join(texts[:most]) + (f" and {len(texts) - most:,} more" if len(texts) > most else "")
