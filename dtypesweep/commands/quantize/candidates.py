"""The storages that each group of matrices may take: those that hold its weights and its inputs."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from dtypesweep.arguments import option
from dtypesweep.arrays import Array
from dtypesweep.checkpoints.gguf.activations import input_format
from dtypesweep.checkpoints.gguf.blocks import GGML_NAMES, ggml_block
from dtypesweep.errors import InputError, warn
from dtypesweep.formats.activations import ActivationFormat
from dtypesweep.formats.codec import ArraySource, Encoder
from dtypesweep.formats.registry import DType, find_dtype
from dtypesweep.formats.storage import Storage
from dtypesweep.measure.input_survey import HEADROOM, SurveyedInputs
from dtypesweep.models.stored import Recipe
from dtypesweep.rounding.damage import sample_rows
from dtypesweep.spec.master import Master, MasterTensor

# The matrices that are one tensor in the file, such as a stack of experts.
Group = tuple[str, ...]
Candidates = dict[Group, list[Storage]]

# A mix leaves out mxfp4, which iq4_xs beats at the same size.
_MIXED = [name for name in GGML_NAMES if name != "mxfp4"]
# No type's float16 scale underflows for weights of this size.
_SAFE_WEIGHT = 2.0**-7
# A scale has underflowed if the squared error is this many times what larger weights would have,
# and is at least this share of the weights' own squares.
_UNDERFLOW_RATIO, _UNDERFLOW_SHARE = 4, 1e-3


def writable(dtype: DType) -> DType:
    if dtype.name == "nvfp4":
        raise InputError(
            "nvfp4 is a ggml type, but it needs a second scale for each matrix, which llama.cpp "
            "does not apply to an embedding, nor to every projection. Try mxfp4 or iq4_xs"
        )
    if dtype.name not in GGML_NAMES:
        raise InputError(f"GGUF cannot hold {dtype.name}. It can hold {', '.join(GGML_NAMES)}")
    return dtype


def in_whole_blocks(storage: Storage, columns: int) -> Storage:
    """Falls back for mxfp4 too, whose last block may be short in a sweep but not in a file."""
    storage = storage.for_columns(columns)
    is_whole = columns % ggml_block(GGML_NAMES[storage.dtype.name]) == 0
    return storage if is_whole else Storage.of(storage.dtype.fallback)


def _asked_for(recipe: Recipe, dtype: str | None, group: Group) -> list[Storage]:
    if len(pinned := {recipe.held.get(name) for name in group}) > 1:
        raise InputError(
            f"{option('overrides')}: a layer's experts are one tensor in GGUF, so {group[0]} and "
            "the like must all have one dtype"
        )
    free = [find_dtype(name) for name in ([dtype] if dtype else _MIXED)]
    dtypes = [writable(held)] if (held := pinned.pop()) else free
    columns = recipe.master.tensors[group[0]].shape[1]
    return [*dict.fromkeys(in_whole_blocks(recipe.storage(each), columns) for each in dtypes)]


def _error_share(weights: Array, storage: Storage) -> float:
    rounded = Encoder(ArraySource(weights), replace(storage, fit="absmax")).rounded(
        slice(0, len(weights))
    )
    error, size = (np.square(each, dtype=np.float64).sum() for each in (rounded - weights, weights))
    return float(error / (size or 1))


def _weight_fault(tensor: MasterTensor, storage: Storage) -> str | None:
    largest = max(map(abs, tensor.extremes))
    weights = f"the weights of {tensor.name}, of up to {largest:.3g},"
    if largest > storage.scaling.limit(storage.element):
        return f"{weights} overflow {storage.dtype.name}"
    if not 0 < largest < _SAFE_WEIGHT:
        return None
    sample = sample_rows(tensor).read(slice(None))
    if (share := _error_share(sample, storage)) < _UNDERFLOW_SHARE:
        return None
    at_best = _error_share(np.ldexp(sample, -math.frexp(largest)[1]), storage)
    return (
        f"{weights} underflow {storage.dtype.name}" if share > _UNDERFLOW_RATIO * at_best else None
    )


def _without_faults(
    candidates: Candidates, fault: Callable[[str, Storage], str | None]
) -> Candidates:
    kept: Candidates = {}
    for group, storages in candidates.items():
        faults = {
            each: next(filter(None, (fault(name, each) for name in group)), None)
            for each in storages
        }
        kept[group] = [each for each in storages if not faults[each]]
        if not kept[group]:
            pattern = re.sub(r"(?<=experts\.)\d+", "*", group[0].removesuffix(".weight"))
            raise InputError(
                f"{storages[0].dtype.name} cannot be used: {faults[storages[0]]}. Name another "
                f"dtype, give a budget, or hold that matrix with {option('overrides')} "
                f"'{pattern}=bfloat16'"
            )
    return kept


def holding_weights(
    master: Master, recipe: Recipe, dtype: str | None, groups: list[Group]
) -> Candidates:
    """Random weights are of ordinary size, and would have to be drawn to be looked at."""
    asked = {group: _asked_for(recipe, dtype, group) for group in groups}
    if master.random:
        return asked
    return _without_faults(
        asked, lambda name, storage: _weight_fault(master.tensors[name], storage)
    )


def formats_to_survey(candidates: Candidates) -> dict[str, set[ActivationFormat]]:
    formats = {
        group: {*filter(None, map(input_format, each))} for group, each in candidates.items()
    }
    return {name: each for group, each in formats.items() if each for name in group}


def bearing_inputs(candidates: Candidates, surveyed: Mapping[str, SurveyedInputs]) -> Candidates:
    """Where there is a choice, it also leaves room for the larger inputs of other text."""

    def fault(name: str, storage: Storage) -> str | None:
        return surveyed[name].fault(input_format(storage)) if name in surveyed else None

    def is_near_overflow(group: Group, storage: Storage) -> bool:
        return any(
            input_format(storage) in surveyed[k].nearly_overflowing for k in group if k in surveyed
        )

    kept = _without_faults(candidates, fault)
    for group, storages in kept.items():
        if safe := [each for each in storages if not is_near_overflow(group, each)]:
            kept[group] = safe
        else:
            warn(
                f"in llama.cpp, {group[0]} in {storages[0].dtype.name} would overflow on text with "
                f"inputs {HEADROOM} times as large"
            )
    return kept
