"""`list`: every dtype of the registry."""

from dataclasses import dataclass, field
from typing import ClassVar

from dtypesweep.commands.outcome import Outcome
from dtypesweep.formats.registry import DTYPES, DType


@dataclass(frozen=True)
class Listed:
    dtype: str
    bits: int
    extended: bool
    code: str
    scaling: str
    aliases: tuple[str, ...]
    # Nothing is run, so these are not fields of the report.
    status: ClassVar[str] = "unverified"
    message: ClassVar[None] = None


@dataclass(kw_only=True)
class Listing(Outcome):
    results: list[Listed] = field(default_factory=list)


def _listed(dtype: DType) -> Listed:
    element = dtype.element
    scaling = dtype.scaling.description(element)
    code = element.description
    return Listed(dtype.name, dtype.bits, dtype.extended, code, scaling, dtype.aliases)


def list_dtypes() -> Listing:
    return Listing(complete=True, results=[*map(_listed, DTYPES)])
