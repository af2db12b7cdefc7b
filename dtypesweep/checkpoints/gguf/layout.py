"""Where each tensor's rows lie in a GGUF file, which splits some tensors and stacks others."""

from dataclasses import dataclass, field

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.checkpoints.gguf.architectures import gguf_architecture
from dtypesweep.spec.architecture import Architecture
from dtypesweep.spec.blocks import Attention


@dataclass
class GgufTensor:
    shape: tuple[int, ...]
    # Whose rows it holds, in order: a tensor's name, and places along that tensor's first axis.
    parts: list[tuple[str, Array]] = field(default_factory=list)


def queries_and_keys(model: Architecture) -> dict[str, Attention]:
    """Gives the weights and biases whose outputs may turn with the position."""
    return {
        f"{model.layer_name(index)}.{branch.name}.{name}_proj.{part}": branch.block
        for index, branch in model.branches()
        for name in "qk"
        for part in ("weight", "bias")
        if isinstance(branch.block, Attention)
    }


def tensor_layout(model: Architecture) -> dict[str, GgufTensor]:
    architecture, layout = gguf_architecture(model), dict[str, GgufTensor]()
    reordered = queries_and_keys(model) if architecture.pairs_neighbours else {}
    for ours, spec in model.tensors.items():
        rows = np.arange(spec.shape[0])
        if block := reordered.get(ours):
            heads, pairing = rows.reshape(-1, block.head_width), np.arange(block.rotated)
            heads[:, pairing] = heads[:, pairing // 2 + pairing % 2 * (block.rotated // 2)]
        for theirs, own in zip(spec.gguf, np.split(rows, len(spec.gguf)), strict=True):
            for usual, renamed in architecture.renames.items():
                theirs = theirs.replace(f".{usual}", f".{renamed}")
            shape = spec.gguf_shape or (len(own), *spec.shape[1:])
            tensor = layout.setdefault(theirs, GgufTensor(shape))
            tensor.parts.append((ours, own))
            if spec.expert is not None:
                tensor.shape = len(tensor.parts), *shape
    return layout
