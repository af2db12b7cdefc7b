"""Each file here defines one or more `Operator` records, which are found here."""

import importlib
import pkgutil

from dtypesweep.verify.operator import Operator

_FOUND = (
    record
    for file in pkgutil.iter_modules(__path__, f"{__name__}.")
    for record in vars(importlib.import_module(file.name)).values()
    if isinstance(record, Operator)
)
OPERATORS = {record.name: record for record in sorted(_FOUND, key=lambda record: record.name)}
VERIFIERS = {k: entry for record in OPERATORS.values() for k, entry in record.verifiers.items()}
