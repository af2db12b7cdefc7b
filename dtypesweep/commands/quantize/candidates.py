"""The storages that each group of matrices may take: those that hold its weights and its inputs."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from dtypesweep.arguments import option
from dtypesweep.arrays import Array
from dtypesweep.errors import InputError, warn
from dtypesweep.formats.activations import ActivationFormat
from dtypesweep.formats.codec import ArraySource, Encoder
from dtypesweep.formats.registry import find_dtype
from dtypesweep.formats.storage import Storage
from dtypesweep.measure.input_survey import HEADROOM, SurveyedInputs
from dtypesweep.models.stored import Recipe
from dtypesweep.rounding.damage import sample_rows
from dtypesweep.rounding.outliers import Typical
from dtypesweep.runtimes.base import Group, Runtime, Writer
from dtypesweep.spec.master import Master, MasterTensor

Candidates = dict[Group, list[Storage]]

# No type's float16 scale underflows for weights of this size.
_SAFE_WEIGHT = 2.0**-7
# A scale has underflowed if the squared error is this many times what larger weights would have,
# and is at least this share of the weights' own squares.
_UNDERFLOW_RATIO, _UNDERFLOW_SHARE = 4, 1e-3
# In a mix, outliers are moved to suit the candidate that is nearest to this size.
_TYPICAL_BITS = 5


def _asked_for(
    runtime: Runtime, writer: Writer, recipe: Recipe, dtype: str | None, group: Group
) -> list[Storage]:
    pinned = recipe.overridden.get(group[0])
    if other := next((name for name in group if recipe.overridden.get(name) != pinned), None):
        raise InputError(
            f"{option('overrides')}: {group[0]} and {other} are one tensor in {runtime.name}, so "
            "they and the rest of it must all have one dtype"
        )
    if pinned:
        runtime.require_dtype(pinned)
    asked = pinned or (find_dtype(dtype) if dtype else None)
    return writer.candidates(group, asked, recipe.fit, pinned is not None)


def _error_share(weights: Array, storage: Storage) -> float:
    encoder = Encoder(ArraySource(weights), replace(storage, fit="absmax"))
    rounded = encoder.rounded(slice(0, len(weights)))
    error, size = (np.square(x, dtype=np.float64).sum() for x in (rounded - weights, weights))
    return float(error / (size or 1))


def _weight_fault(tensor: MasterTensor, storage: Storage) -> str | None:
    largest = max(map(abs, tensor.extremes))
    weights = f"the weights of {tensor.name}, of up to {largest:.3g},"
    if largest > storage.limit:
        return f"{weights} overflow {storage.dtype.name}"
    if not 0 < largest < _SAFE_WEIGHT:
        return None
    sample = sample_rows(tensor).read(slice(None))
    if (share := _error_share(sample, storage)) < _UNDERFLOW_SHARE:
        return None
    at_best = _error_share(np.ldexp(sample, -math.frexp(largest)[1]), storage)
    underflows = share > _UNDERFLOW_RATIO * at_best
    return f"{weights} underflow {storage.dtype.name}" if underflows else None


def _without_faults(
    candidates: Candidates, fault: Callable[[str, Storage], str | None]
) -> Candidates:
    kept: Candidates = {}
    for group, storages in candidates.items():
        faults = {s: next(filter(None, (fault(name, s) for name in group)), None) for s in storages}
        kept[group] = [storage for storage in storages if not faults[storage]]
        if not kept[group]:
            pattern = re.sub(r"(?<=experts\.)\d+", "*", group[0].removesuffix(".weight"))
            raise InputError(
                f"{storages[0].dtype.name} cannot be used: {faults[storages[0]]}. Name another "
                f"dtype, give a budget, or hold that matrix with {option('overrides')} "
                f"'{pattern}=bfloat16'"
            )
    return kept


def asked_for(runtime: Runtime, writer: Writer, recipe: Recipe, dtype: str | None) -> Candidates:
    return {group: _asked_for(runtime, writer, recipe, dtype, group) for group in writer.groups}


def holding_weights(asked: Candidates, master: Master) -> Candidates:
    """Random weights are of ordinary size, and would have to be drawn to be looked at."""
    if master.random:
        return asked
    return _without_faults(
        asked, lambda name, storage: _weight_fault(master.tensors[name], storage)
    )


def typical_roundings(
    writer: Writer, candidates: Candidates, rounds_inputs: bool
) -> dict[str, Typical]:
    """They owe nothing to a budget, so that each file of a ladder is as it would be alone."""
    typical: dict[str, Typical] = {}
    for group, storages in candidates.items():
        if compensated := [storage for storage in storages if storage.fit == "gptq"]:
            storage = min(compensated, key=lambda each: abs(each.dtype.bits - _TYPICAL_BITS))
            inputs = writer.input_format(storage) if rounds_inputs else None
            typical |= dict.fromkeys(group, Typical(storage, inputs))
    return typical


def formats_to_survey(writer: Writer, candidates: Candidates) -> dict[str, set[ActivationFormat]]:
    surveyed: dict[str, set[ActivationFormat]] = {}
    for group, storages in candidates.items():
        if formats := {*filter(None, map(writer.input_format, storages))}:
            surveyed |= dict.fromkeys(group, formats)
    return surveyed


def bearing_inputs(
    runtime: Runtime, writer: Writer, candidates: Candidates, surveyed: Mapping[str, SurveyedInputs]
) -> Candidates:
    """Where there is a choice, it also leaves room for the larger inputs of other text."""

    def fault(name: str, storage: Storage) -> str | None:
        return surveyed[name].fault(writer.input_format(storage)) if name in surveyed else None

    def is_near_overflow(group: Group, storage: Storage) -> bool:
        rounding = writer.input_format(storage)
        return any(rounding in surveyed[k].nearly_overflowing for k in group if k in surveyed)

    kept = _without_faults(candidates, fault)
    for group, storages in kept.items():
        if safe := [choice for choice in storages if not is_near_overflow(group, choice)]:
            kept[group] = safe
        else:
            warn(
                f"in {runtime.name}, {group[0]} in {storages[0].dtype.name} would overflow on text "
                f"with inputs {HEADROOM} times as large"
            )
    return kept
