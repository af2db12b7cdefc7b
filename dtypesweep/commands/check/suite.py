"""Chooses checks, runs them on one backend, and records each verdict."""

import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np

from dtypesweep.backends.base import Backend
from dtypesweep.backends.shapes import Shape
from dtypesweep.backends.vendors import COMPILED
from dtypesweep.commands.check import dump
from dtypesweep.commands.check.records import (
    CheckedDevice,
    CheckReport,
    CheckRequest,
    CheckRow,
    Job,
    Mismatch,
    device_label,
)
from dtypesweep.commands.outcome import ROW_ERRORS, describe_error, running
from dtypesweep.errors import BackendError, InputError, suggest
from dtypesweep.formats.registry import DType
from dtypesweep.verify.case import Arrays, Case
from dtypesweep.verify.operator import Skipped
from dtypesweep.verify.operators import OPERATORS
from dtypesweep.verify.outputs import GuardedMemory, Output


def select(dtypes: list[DType], ops: Iterable[str], kernels: str | None = None) -> list[Job]:
    wanted = [name.strip().lower() for entry in ops for name in entry.split(",")] or list(OPERATORS)
    for op in wanted:
        if op not in OPERATORS:
            raise InputError(
                f"unknown --op {op!r}{suggest(op, OPERATORS)}; there are {', '.join(OPERATORS)}"
            )
    cases = [case for op in OPERATORS.values() for case in op.cases]
    for dtype in dtypes:
        first = dtype is dtypes[0]
        cases += (case for op in OPERATORS.values() for case in op.dtype_cases(dtype, first))
    chosen = (
        case
        for case in cases
        if not kernels or case.kernels in (None, kernels) or kernels == COMPILED
    )
    return _vendor_last([(case, None) for case in chosen if case.op in wanted])


def _vendor_last(jobs: list[Job]) -> list[Job]:
    """A crash inside the vendor's library must not cost the other checks."""
    return sorted(jobs, key=lambda job: job[0].op == "vendor")


def _for_sets(jobs: list[Job], kernel_sets: Sequence[str]) -> list[Job]:
    """The compiled set shares no kernel with the portable one, so it takes that one's cases too."""
    others = [job for job in jobs if job[1] is not None or job[0].kernels != COMPILED]
    if COMPILED not in kernel_sets:
        return others
    made = (case for case, dumped in jobs if dumped is None and case.kernels != "matrix")
    cases = (replace(case, kernels=COMPILED) for case in made if OPERATORS[case.op].is_compiled)
    kept = (job for job in others if job[1] is not None or "portable" in kernel_sets)
    return [*kept, *((case, None) for case in cases)]


def from_dump(folder: Path) -> list[Job]:
    jobs: list[Job] = list(dump.load(folder))
    for case, _ in jobs:
        if case.op not in OPERATORS:
            raise InputError(f"{folder} holds a check of the unknown op {case.op!r}")
    return _vendor_last(jobs)


def shapes_of(jobs: list[Job], compiled: bool = False) -> list[Shape]:
    """Gives the CPU's compiled cases' or the others'. A dump's sizes have not been checked yet."""
    cases = (
        case for case, dumped in jobs if dumped is None and (case.kernels == COMPILED) == compiled
    )
    return [shape for case in cases for shape in OPERATORS[case.op].shapes_of(case)]


def make_inputs(case: Case) -> Arrays:
    return OPERATORS[case.op].make(case, np.random.default_rng(zlib.crc32(case.name.encode())))


def _outputs(backend: Backend, case: Case, inputs: Arrays, iterations: int) -> list[Output]:
    """Gives the first run's outputs, and those of the first repeat that differs from them."""

    def once() -> list[Output]:
        with backend.scope():
            memory = GuardedMemory(backend)
            return OPERATORS[case.op].run(memory, case, inputs) + memory.margins()

    first = once()
    for repeat in range(2, iterations + 1):
        changed = [
            Output(f"{new.label}, run {repeat} against run 1", new.actual, old.actual, exact=True)
            for new, old in zip(once(), first, strict=True)
            if new.actual.tobytes() != old.actual.tobytes()
        ]
        if changed:
            return first + changed
    return first


def _judge(row: CheckRow, outputs: list[Output]) -> None:
    for output in outputs:
        error, index = output.judge()
        row.error = max(row.error or 0.0, error)
        if index is not None and row.mismatch is None:
            values = float(output.expected[index]), float(output.actual[index])
            row.mismatch = Mismatch(output.label, index, *values)
            row.status, row.message = "fail", str(row.mismatch)


def _row(backend: Backend, case: Case) -> CheckRow:
    identity = backend.identity
    label = device_label(identity.backend, identity.device.get("index"))
    return CheckRow(case.name, case.op, case.dtype, identity.device["target"], device=label)


def run_case(
    backend: Backend, case: Case, inputs: Arrays, iterations: int = 1
) -> tuple[CheckRow, list[Output]]:
    row, outputs = _row(backend, case), []
    try:
        backend.trim()
        outputs = _outputs(backend, case, inputs, iterations)
        _judge(row, outputs)
    except Skipped as reason:
        row.status, row.message = "skip", str(reason)
    except ROW_ERRORS as error:
        row.status, row.message = "error", describe_error(error)
    return row, outputs


def _stop_if_lost(backend: Backend, row: CheckRow, left: int) -> None:
    """After a fault a device refuses everything, which says nothing about the other checks."""
    try:
        with backend.scope():
            backend.copy(backend.upload(np.ones(1, np.float32)), out := backend.empty(1, 1))
            backend.read(out)
    except BackendError as error:
        raise BackendError(
            f"stopped after `{row.name}`, as the device cannot even copy a number "
            f"({describe_error(error)}); checks not run: {left}"
        ) from None


def _prepare(backend: Backend, jobs: list[Job], required: bool) -> dict[str | None, str]:
    """Starts compiling, and says why each set of kernels that cannot run here cannot."""
    reasons = {"matrix": "no matrix cores", COMPILED: "this is not a CPU"}
    absent: dict[str | None, str] = {
        k: v for k, v in reasons.items() if k not in backend.kernel_sets
    }
    backend.expect(shapes_of(jobs))
    if COMPILED not in absent and any(case.kernels == COMPILED for case, _ in jobs):
        try:
            backend.with_kernels(COMPILED).expect(shapes_of(jobs, compiled=True))
        except BackendError as error:
            if required:
                raise
            absent[COMPILED] = str(error)
    return absent


def run_checks(
    request: CheckRequest,
    on_row: Callable[[CheckRow], None],
    on_open: Callable[[CheckedDevice], None] = lambda device: None,
    on_count: Callable[[int], None] = lambda count: None,
    stop_at_hipblaslt: bool = False,
) -> CheckReport:
    """A dump runs on the kernels that the request names, else on its own, else on the default."""
    jobs, backend_request, iterations = request.jobs, request.backend_request, request.iterations
    report = CheckReport(settings={"iterations": iterations})
    # Faults are what this looks for, so it must not fall back around them.
    with running(report, backend_request, work=None) as backend:
        if backend is None:
            return report
        available = backend.kernel_sets
        report.kernels = backend_request.kernels or ",".join(available)
        identity = backend.identity
        label = device_label(identity.backend, identity.device.get("index"))
        facts = identity.backend, identity.device, report.kernels, identity.versions
        report.devices = [CheckedDevice(label, *facts)]
        report.gpus_left_out = max(identity.gpus - 1, 0)
        on_open(report.devices[0])
        if identity.graph_warning and any(case.op == "graph" for case, _ in jobs):
            report.warn(identity.graph_warning)
        where = {k: getattr(report, k) for k in ("backend", "device", "versions", "warnings")}
        jobs = _for_sets(jobs, [backend_request.kernels] if backend_request.kernels else available)
        on_count(len(jobs))
        absent = _prepare(backend, jobs, required=backend_request.kernels == COMPILED)
        for case, dumped in jobs:
            if stop_at_hipblaslt and (identity.backend, case.op) == ("rocm", "vendor"):
                break
            started = time.perf_counter()
            supported = None if case.kernels in absent else case.kernels
            kernels = backend_request.kernels or supported or backend.kernels
            if dumped is None and case.kernels != supported:
                row = replace(_row(backend, case), status="skip", message=absent[case.kernels])
            else:
                inputs = make_inputs(case) if dumped is None else dumped
                ran = replace(case, kernels=case.kernels and kernels)
                saved = request.dump_to and dump.Dump(request.dump_to, ran, inputs, where)
                with closing(saved) if saved else nullcontext():
                    chosen, is_dump = backend.with_kernels(kernels), dumped is not None
                    row, outputs = _run_or_refuse(chosen, ran, inputs, iterations, is_dump)
                    if saved and row.status in ("fail", "error"):
                        saved.keep(outputs, row.message)
            row.seconds = time.perf_counter() - started
            report.results.append(row)
            on_row(row)
            if row.status == "error" and (left := len(jobs) - len(report.results)):
                _stop_if_lost(backend, row, left)
    return report


def _run_or_refuse(
    backend: Backend, case: Case, inputs: Arrays, iterations: int, from_user: bool
) -> tuple[CheckRow, list[Output]]:
    """Each check computes its reference first, so a dump's wrong shapes never reach a device."""
    try:
        return run_case(backend, case, inputs, iterations)
    except (ValueError, LookupError, TypeError, ArithmeticError) as error:
        if from_user:
            raise InputError(f"the dump of {case.name!r} is damaged: {error!r}") from error
        raise
