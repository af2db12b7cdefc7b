"""How `doctor` looks."""

from dtypesweep.commands.doctor import Diagnosis, DoctorReport
from dtypesweep.report.columns import size
from dtypesweep.report.view import View


def _diagnosis_lines(row: Diagnosis) -> list[str]:
    device: dict[str, object] = {**row.device} if row.device else {}
    details = [f"{key} {device[key]}" for key in ("target", "wave", "cores") if key in device]
    details += [size(memory)] if row.device and (memory := row.device.get("memory_bytes")) else []
    details += ["integrated"] if device.get("integrated") else []
    name = f"device {device['index']}" if "index" in device else "device"
    error = row.kernel_error
    facts = {
        "library": row.library,
        "versions": ", ".join(f"{key} {value}" for key, value in row.versions.items()),
        name: device and f"{device['name']} ({', '.join(details)})",
        "test": error is not None and f"smoke block in int4, error {error:.1e}",
        "cause": row.message,
        "cure": row.cure,
    }
    lines = [f"  {key + ':':<10}{value}" for key, value in facts.items() if value]
    return [f"{row.backend}: {row.status.upper()}", *lines]


def doctor_view(report: DoctorReport) -> View:
    lines = [line for row in report.results for line in _diagnosis_lines(row)]
    lines.append(", ".join(f"{name} {version}" for name, version in report.versions.items()))
    lines += [f"code cache: {report.cache}", *(f"warning: {text}" for text in report.warnings)]
    return View("doctor", report, Diagnosis, [], lines, notes=lines)
