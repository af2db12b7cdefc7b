"""What verification found, and how much it looked at."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["pass", "fail", "error", "skip", "unverified"]


@dataclass(frozen=True)
class Coverage:
    """How much of a forward pass was compared with the reference."""

    layers: int
    of_layers: int
    tokens: int
    of_tokens: int
    # The most rows of a matrix, or None for all.
    matrix_rows: int | None = None
    # Layers that were also compared as a whole, which checks their wiring.
    whole_layers: int = 1


@dataclass(frozen=True)
class Verdict:
    error: float
    failure: str | None
    coverage: Coverage | None = None

    @property
    def status(self) -> Status:
        return "fail" if self.failure else "pass"
