"""What names a checkpoint in reports: a hash of its maths and its values, whatever its layout.

`compare` refuses reports whose identities differ, so what is hashed here must never change.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import fields, is_dataclass

import numpy as np

from dtypesweep.arrays import WORD_MASK, hash_words
from dtypesweep.errors import InputError
from dtypesweep.parallel import row_blocks, thread_map
from dtypesweep.spec.architecture import Architecture
from dtypesweep.spec.blocks import Mamba, Mamba2, Recurrent
from dtypesweep.spec.master import MasterTensor
from dtypesweep.spec.types import MODEL_TYPES


def _mamba_settings(model: Architecture) -> tuple[object, ...]:
    """Gives the settings of a model of only Mamba blocks, in the order that was released."""
    block = model.blocks(Recurrent)[0]
    second = block if isinstance(block, Mamba2) else Mamba2()
    sizes = model.width, block.inner, model.depth, model.vocabulary, block.states, block.taps
    rank = block.rank if isinstance(block, Mamba) else 0
    mixer = rank, second.heads, second.groups, model.tied, bool(block.biased), block.conv_bias
    limits = model.epsilon, model.mixer_epsilon, second.delta_limit
    further = ["norm_before_gate"] if second.norm == "before_gate" else []
    return model.family, *sizes, *mixer, *limits, *further


def _described(value: object) -> object:
    """Leaves out fields that have their defaults, so that adding a field changes no identity."""
    if isinstance(value, tuple):
        return [*map(_described, value)]
    if not is_dataclass(value):
        return value
    compared = ((part, getattr(value, part.name)) for part in fields(value) if part.compare)
    return {part.name: _described(setting) for part, setting in compared if setting != part.default}


def _content_hash(tensor: MasterTensor, source: str) -> int:
    if not np.isfinite(tensor.extremes).all():
        raise InputError(f"{source}: {tensor.name!r} holds a NaN or infinite weight")

    def hash_block(rows: slice) -> int:
        return hash_words(tensor.read(rows).view("<u4").reshape(-1), rows.start * tensor.shape[1])

    return sum(thread_map(hash_block, row_blocks(*tensor.shape))) & WORD_MASK


def checkpoint_identity(
    architecture: Architecture, tensors: Iterable[MasterTensor], source: str
) -> str:
    describe = _mamba_settings if MODEL_TYPES[architecture.family].only_mamba else _described
    content = describe(architecture), [_content_hash(tensor, source) for tensor in tensors]
    return f"{architecture.family}:{hashlib.sha256(repr(content).encode()).hexdigest()[:16]}"
