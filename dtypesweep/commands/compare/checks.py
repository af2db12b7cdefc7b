"""What newly fails, is skipped or is missing, between two runs of `check`."""

from dtypesweep.backends.vendors import is_gpu
from dtypesweep.commands.check.records import device_label
from dtypesweep.commands.compare.records import Comparison
from dtypesweep.commands.compare.stored import StoredReport
from dtypesweep.commands.compare.verdicts import compare_verdicts
from dtypesweep.files import Json

# Rows by their check's name, for each device's label.
Devices = dict[str, dict[str, Json]]


def _by_device(report: StoredReport) -> Devices:
    # The first release's rows name no device, as a report had only one.
    device = report.content.get("device")
    index = device.get("index") if isinstance(device, dict) else None
    only = device_label(str(report.content.get("backend")), index)
    rows = report.rows(("name",), lambda row: (str(row.get("device") or only), str(row["name"])))
    devices: Devices = {}
    for (label, name), row in rows.items():
        devices.setdefault(label, {})[name] = row
    return devices


def _compare_device(prefix: str, a: dict[str, Json], b: dict[str, Json]) -> list[Comparison]:
    return [compare_verdicts(prefix + name, a.get(name), b.get(name)) for name in a | b]


def compare_checks(a: StoredReport, b: StoredReport) -> list[Comparison]:
    before, after = _by_device(a), _by_device(b)
    if not any(row["status"] == "pass" for rows in before.values() for row in rows.values()):
        raise a.error("holds no check that passed, so nothing could regress from it")
    # Any two devices may be compared, but the CPU cannot stand in for a GPU that has gone.
    if len(before) == len(after) == 1 and (is_gpu(*after) or not is_gpu(*before)):
        return _compare_device("", *before.values(), *after.values())
    results = []
    for label in before | after:
        if label in after:
            results += _compare_device(f"{label} ", before.get(label, {}), after[label])
        else:
            message = f"this device, with its {len(before[label])} checks, is only in A"
            results.append(Comparison(name=label, dtype=None, status="missing", message=message))
    return results
