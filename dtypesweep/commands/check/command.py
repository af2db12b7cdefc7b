"""`check`: one verdict, for one device or for every GPU of the machine."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from dtypesweep.backends.select import note_absence
from dtypesweep.backends.survey import VendorSurvey
from dtypesweep.backends.vendors import VENDORS, is_gpu
from dtypesweep.commands.check.processes import DeviceProcess, device_error, run_side_by_side
from dtypesweep.commands.check.records import CheckedDevice, CheckReport, CheckRequest, CheckRow
from dtypesweep.commands.check.suite import run_checks, shapes_of
from dtypesweep.commands.outcome import Interrupted
from dtypesweep.errors import BackendError, BackendUnavailable

OnRow = Callable[[CheckRow], None]
OnCount = Callable[[int], None]


@contextmanager
def _gathering(report: CheckReport, processes: list[DeviceProcess]) -> Iterator[None]:
    """Adds the processes' rows to the report, even after Ctrl-C."""
    report.complete = False
    try:
        yield
    except KeyboardInterrupt as interrupt:
        raise Interrupted(report) from interrupt
    finally:
        for process in processes:
            report.results += process.rows
            for message in process.warnings:
                if message not in report.warnings:
                    report.warn(message)
            if process.device.label not in (device.label for device in report.devices):
                report.devices.append(process.device)
    report.complete = True


def _on_device(request: CheckRequest, vendor: str, index: int, on_row: OnRow) -> DeviceProcess:
    backend_request = replace(request.backend_request, backend=vendor, device=index)
    return DeviceProcess(replace(request, backend_request=backend_request), on_row)


def _one_device(request: CheckRequest, on_row: OnRow, on_count: OnCount) -> CheckReport:
    report = run_checks(request, on_row, on_count=on_count, stop_at_hipblaslt=True)
    left = [job for job in request.jobs if job[0].op == "vendor"]
    if report.complete and report.device and report.backend == "rocm" and left:
        # hipBLASLt is optional, and can crash when it lacks files for a chip.
        process = _on_device(replace(request, jobs=left), "rocm", report.device["index"], on_row)
        with _gathering(report, [process]):
            run_side_by_side([process])
    if request.backend_request.backend == "auto":
        tried = {report.backend, *(skip.backend for skip in report.skipped)}
        for vendor in VENDORS.keys() - tried:
            with suppress(BackendUnavailable, BackendError):
                report.gpus_left_out += VendorSurvey(vendor).count()
    return report


def _every_gpu(request: CheckRequest, on_row: OnRow, on_count: OnCount) -> CheckReport:
    backend_request, counts = request.backend_request, {}
    report = CheckReport(settings={"iterations": request.iterations})
    for vendor in VENDORS if backend_request.backend == "auto" else [backend_request.backend]:
        try:
            counts[vendor] = VendorSurvey(vendor).count()
        except BackendUnavailable as absence:
            report.skipped.append(note_absence(vendor, absence, backend_request))
        except BackendError as error:
            report.devices.append(CheckedDevice(vendor, vendor))
            report.results.append(device_error(report.devices[-1], str(error)))
            on_row(report.results[-1])
    if not (counts or report.results):
        # With no GPU this is a plain `check`, whose SKIP has just been said.
        alone = replace(backend_request, device=None, on_skip=None)
        return _one_device(replace(request, backend_request=alone), on_row, on_count)
    gpus = [(vendor, index) for vendor, count in counts.items() for index in range(count)]
    processes = [_on_device(request, vendor, index, on_row) for vendor, index in gpus]
    report.backend = next(iter(counts), None)
    with _gathering(report, processes):
        for vendor, count in counts.items():
            if count > 1:
                VendorSurvey(vendor).fill_cache(shapes_of(request.jobs), backend_request.kernels)
        run_side_by_side(processes)
    return report


def _is_hipblaslt_on_another_gpu(row: CheckRow) -> bool:
    return row.op == "vendor" and is_gpu(row.device) and not row.device.startswith("rocm")


def _skip_failure(report: CheckReport) -> str | None:
    if not is_gpu(report.backend) and report.skipped:
        return "--fail-on-skip, and no GPU was available"
    skipped = [row for row in report.results if row.status == "skip"]
    # Nothing could make hipBLASLt run outside ROCm, so that SKIP counts only if it is all there is.
    curable = [row for row in skipped if not _is_hipblaslt_on_another_gpu(row)]
    if curable or len(skipped) == len(report.results):
        return f"--fail-on-skip, and {len(curable or skipped)} check(s) were skipped"
    return None


def check(
    request: CheckRequest,
    every_gpu: bool,
    fail_on_skip: bool,
    on_row: OnRow,
    on_count: OnCount = lambda count: None,
) -> CheckReport:
    report = (_every_gpu if every_gpu else _one_device)(request, on_row, on_count)
    if every_gpu and report.devices:
        first = report.devices[0]
        report.backend, report.device, report.kernels = first.backend, first.device, first.kernels
        report.versions |= first.versions
    if fail_on_skip and report.complete:
        report.failure = _skip_failure(report)
    return report
