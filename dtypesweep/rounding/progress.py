"""How long work says where it has got to."""

from collections.abc import Callable

# The stage's name, how much of it is done, and of how much.
OnProgress = Callable[[str, int, int], None]


def no_progress(stage: str, done: int, total: int) -> None:
    pass
