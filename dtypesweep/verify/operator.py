"""The record that describes an operator to verification and to `check`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from dtypesweep.backends.shapes import Shape
from dtypesweep.formats.registry import DType
from dtypesweep.formats.storage import Storage
from dtypesweep.verify.case import Arrays, Case
from dtypesweep.verify.outputs import GuardedMemory, Output
from dtypesweep.verify.sampler import Sampler


class Skipped(Exception):
    """This backend has nothing to check here."""


# Takes a sampler and an operator's arguments, runs it, and gives what to compare. It computes the
# reference first, so that a damaged dump's shapes never reach a device.
Verify = Callable[..., Iterator[Output]]


@dataclass(frozen=True, kw_only=True)
class Operator:
    """All that verification, `check`, `compile` and the help know of an operator."""

    # What `--op` calls it.
    name: str
    # For each of the backend's methods: what messages call it, and how a sweep verifies it.
    verifiers: Mapping[str, tuple[str, Verify]] = field(default_factory=dict)
    # How a case's inputs are made, and how it is run.
    make: Callable[[Case, np.random.Generator], Arrays]
    run: Callable[[GuardedMemory, Case, Arrays], list[Output]]
    # The cases that it always has, and those that it has in a dtype, which may be the first.
    cases: Iterable[Case] = ()
    dtype_cases: Callable[[DType, bool], Iterable[Case]] = lambda dtype, first: ()
    # What published models need compiled: always, and for a dtype.
    shapes: Sequence[Shape] = ()
    dtype_shapes: Callable[[Storage], Iterable[Shape]] = lambda storage: ()
    # And for the first dtype alone, since few models need them and each dtype adds seconds.
    rare_shapes: Callable[[Storage], Iterable[Shape]] = lambda storage: ()
    # What a case needs compiled, if that is not `shapes`.
    case_shapes: Callable[[Case], Sequence[Shape]] | None = None
    # False where the CPU's compiled set has no kernel of its own.
    is_compiled: bool = True

    def shapes_of(self, case: Case) -> Sequence[Shape]:
        return self.case_shapes(case) if self.case_shapes else self.shapes


def verified(
    verify: Verify, arguments: Callable[[GuardedMemory, Case, Arrays], tuple[object, ...]]
) -> Callable[[GuardedMemory, Case, Arrays], list[Output]]:
    """Runs a check just as a sweep verifies the operator, on all of its output."""

    def run(memory: GuardedMemory, case: Case, arrays: Arrays) -> list[Output]:
        return [*verify(Sampler(memory.backend, whole=True), *arguments(memory, case, arrays))]

    return run
