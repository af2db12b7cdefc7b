"""Run Mamba with its weights stored in each of 34 dtypes, checked against a float64 reference.

The names in `__all__` are the public API. Submodules are internal, and may change.
"""

import importlib
from typing import TYPE_CHECKING

from dtypesweep.errors import (
    BackendError,
    BackendUnavailable,
    DtypesweepError,
    DtypesweepWarning,
    InputError,
)
from dtypesweep.version import __version__

if TYPE_CHECKING:
    from dtypesweep.api import Model, Mounted, build_model, mount, quantize, sweep
    from dtypesweep.commands.quantize.records import QuantizeReport
    from dtypesweep.commands.sweep.records import Report, Row
    from dtypesweep.formats.codec import Encoded, decode, encode

__all__ = [
    "BackendError",
    "BackendUnavailable",
    "DtypesweepError",
    "DtypesweepWarning",
    "Encoded",
    "InputError",
    "Model",
    "Mounted",
    "QuantizeReport",
    "Report",
    "Row",
    "__version__",
    "build_model",
    "decode",
    "encode",
    "mount",
    "quantize",
    "sweep",
]

# Imported on first use, so that `--help` and the compiler's workers load no NumPy.
_HOMES = {
    "formats.codec": ("Encoded", "decode", "encode"),
    "api": ("Model", "Mounted", "build_model", "mount", "quantize", "sweep"),
    "commands.quantize.records": ("QuantizeReport",),
    "commands.sweep.records": ("Report", "Row"),
}


def __getattr__(name: str) -> object:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
