"""What a report computed, and where, in words."""

from dtypesweep.commands.outcome import Outcome
from dtypesweep.spec.smoke import SMOKE


def where(outcome: Outcome) -> str:
    device = outcome.device
    return f"{outcome.backend}: {device['name']} ({device['target']})" if device else "nowhere"


def after_bos(outcome: Outcome) -> str:
    return " after BOS" if outcome.settings.get("bos") and outcome.settings["text"] else ""


def describe_windows(outcome: Outcome) -> str:
    settings = outcome.settings
    kind = "" if settings["text"] or settings["model"] == SMOKE else "random "
    return f"{settings['windows']} × {settings['seq_len']} {kind}tokens{after_bos(outcome)}"


def describe_settings(outcome: Outcome) -> str:
    settings = outcome.settings
    parts = [str(outcome.source), f"scale {settings['scale']}"]
    parts += [f"fit {settings['fit']}"] if settings["fit"] != "absmax" else []
    parts += [f"calibration {settings['calibration']}"] if "calibration" in settings else []
    parts += [f"{len(settings['set'])} matrices held by --set"] if settings.get("set") else []
    parts += [describe_windows(outcome)] if "windows" in settings else []
    return ", ".join(parts)
