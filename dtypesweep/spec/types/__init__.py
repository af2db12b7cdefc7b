"""A file for each model type, which defines `TYPE` and perhaps `PRESETS`. They are found here.

A preset is the architecture of a published model. Its weights are drawn, not fetched.
"""

import importlib
import pkgutil

from dtypesweep.spec.architecture import Architecture
from dtypesweep.spec.model_type import ModelType

MODEL_TYPES: dict[str, ModelType] = {}
PRESETS: dict[str, Architecture] = {}
for _file in pkgutil.iter_modules(__path__, f"{__name__}."):
    _module = importlib.import_module(_file.name)
    MODEL_TYPES[_module.TYPE.name] = _module.TYPE
    PRESETS |= getattr(_module, "PRESETS", {})
