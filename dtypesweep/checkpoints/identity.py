"""What names a checkpoint in reports: a hash of its maths and its values, whatever its layout.

`compare` refuses reports whose identities differ, so what is hashed here must never change.
"""

import hashlib
from collections.abc import Iterable

import numpy as np

from dtypesweep.arrays import WORD_MASK, hash_words
from dtypesweep.errors import InputError
from dtypesweep.parallel import row_blocks, thread_map
from dtypesweep.spec.architecture import Architecture
from dtypesweep.spec.master import MasterTensor


def _settings(model: Architecture) -> tuple[object, ...]:
    sizes = model.width, model.inner, model.layers, model.vocabulary, model.states, model.taps
    mixer = model.rank, model.heads, model.groups, model.tied, model.bias, model.conv_bias
    limits = model.epsilon, model.mixer_epsilon, model.delta_limit
    # A further setting is hashed only where it is in use, so that other identities stay.
    further = ["norm_before_gate"] if model.norm_before_gate else []
    return model.family, *sizes, *mixer, *limits, *further


def _content_hash(tensor: MasterTensor, source: str) -> int:
    if not np.isfinite(tensor.extremes).all():
        raise InputError(f"{source}: {tensor.name!r} holds a NaN or infinite weight")

    def hash_block(rows: slice) -> int:
        return hash_words(tensor.read(rows).view("<u4").reshape(-1), rows.start * tensor.shape[1])

    return sum(thread_map(hash_block, row_blocks(*tensor.shape))) & WORD_MASK


def checkpoint_identity(
    architecture: Architecture, tensors: Iterable[MasterTensor], source: str
) -> str:
    content = _settings(architecture), [_content_hash(tensor, source) for tensor in tensors]
    return f"{architecture.family}:{hashlib.sha256(repr(content).encode()).hexdigest()[:16]}"
