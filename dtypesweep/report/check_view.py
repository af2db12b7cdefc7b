"""How `check` looks."""

from collections import Counter

from dtypesweep.backends.vendors import is_gpu
from dtypesweep.commands.check.records import CheckedDevice, CheckReport, CheckRow
from dtypesweep.report.columns import VERDICT, figure, label
from dtypesweep.report.headings import where
from dtypesweep.report.lines import dtype_counts, other_counts, pairs
from dtypesweep.report.notes import ending
from dtypesweep.report.view import Column, Table, TestCase, View


def check_line(row: CheckRow, name_device: bool) -> str:
    status = "FAIL" if row.status == "error" else row.status.upper()
    words = [status, *[row.device] * name_device, row.target, row.name, *pairs(row, error=".2g")]
    return " ".join(words + ([f"({row.message})"] if row.message else []))


def _tally(rows: list[CheckRow]) -> str:
    counts = Counter(row.status for row in rows)
    failed = counts["fail"] + counts["error"]
    return f"{counts['pass']} passed, {failed} failed, {counts['skip']} skipped"


def _nothing_passed(rows: list[CheckRow]) -> list[str]:
    return [] if any(row.status == "pass" for row in rows) else ["NOTHING PASSED"]


def _device_line(device: CheckedDevice, report: CheckReport) -> str:
    rows = [row for row in report.results if row.device == device.label]
    name = "{name} ({target})".format(**device.device) if device.device else "not opened"
    return "; ".join([f"{device.label} {name}: {_tally(rows)}", *_nothing_passed(rows)])


def _summary(report: CheckReport, name_devices: bool) -> list[str]:
    rows = report.results
    counts = dtype_counts(row.dtype for row in rows if row.dtype)
    parts = [_tally(rows), f"dtypes={counts['all']}", f"extended formats={counts['extended']}"]
    parts += other_counts(counts)
    gpus = sum(is_gpu(device.backend) for device in report.devices)
    parts.append(f"GPUs={gpus}" if name_devices else where(report))
    if report.gpus_left_out:
        parts.append(f"{report.gpus_left_out} other GPU(s) left out: see --device all")
    devices = [_device_line(device, report) for device in report.devices if name_devices]
    return [*devices, "; ".join(parts + _nothing_passed(rows))]


def _test_cases(report: CheckReport, name_devices: bool) -> list[TestCase]:
    cases = []
    for row in report.results:
        group = ".".join([*[row.device] * name_devices, row.target, row.op])
        cases.append(TestCase(group, row.name, row.status, row.message, row.seconds))
    if report.backend is None:
        cases += [TestCase(s.backend, "available", "skip", s.explanation) for s in report.skipped]
    if report.failure:
        cases.append(TestCase("run", "nothing skipped", "fail", report.failure))
    return cases


def _properties(report: CheckReport, name_devices: bool) -> dict[str, object]:
    if not name_devices:
        return {**(report.device or {}), "gpus_left_out": report.gpus_left_out}
    return {
        f"{device.label}.{name}": value
        for device in report.devices
        for name, value in {**(device.device or {}), **device.versions}.items()
    }


def check_view(report: CheckReport, name_devices: bool) -> View:
    rows = report.results
    columns: list[Column[CheckRow]] = [VERDICT, *[label("device", "device")] * name_devices]
    columns.append(label("check", "name"))
    closing = _summary(report, name_devices) if report.backend else []
    closing += ([f"FAIL: {report.failure}"] if report.failure else []) + ending(report)
    failures = [check_line(row, name_devices) for row in rows if row.status in ("fail", "error")]
    return View(
        "check",
        report,
        CheckRow,
        [Table.of([*columns, figure("error", "error", ".1e")], rows)],
        [check_line(row, name_devices) for row in rows],
        notes=failures + closing,
        closing=closing,
        cases=_test_cases(report, name_devices),
        properties=_properties(report, name_devices),
    )
