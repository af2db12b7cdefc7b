"""Where each tensor's rows lie in a GGUF file, which splits some tensors and stacks others."""

from dataclasses import dataclass, field

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.runtimes.llama_cpp.architectures import gguf_architecture
from dtypesweep.runtimes.llama_cpp.tensor_names import gguf_names, gguf_shapes
from dtypesweep.spec.architecture import Architecture
from dtypesweep.spec.blocks import Attention


@dataclass
class GgufTensor:
    shape: tuple[int, ...]
    # Whose rows it holds, in order: a tensor's name, and places along that tensor's first axis.
    parts: list[tuple[str, Array]] = field(default_factory=list)


def queries_and_keys(model: Architecture) -> dict[str, Attention]:
    """Gives the weights and biases whose outputs RoPE may rotate."""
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
    names, shapes = gguf_names(model), gguf_shapes(model)
    for ours, spec in model.tensors.items():
        rows = np.arange(spec.shape[0])
        if block := reordered.get(ours):
            heads, pairing = rows.reshape(-1, block.head_width), np.arange(block.rotated)
            heads[:, pairing] = heads[:, pairing // 2 + pairing % 2 * (block.rotated // 2)]
        for theirs, share in zip(names[ours], np.split(rows, len(names[ours])), strict=True):
            for usual, renamed in architecture.renames.items():
                theirs = theirs.replace(f".{usual}", f".{renamed}")
            shape = shapes.get(ours, (len(share), *spec.shape[1:]))
            tensor = layout.setdefault(theirs, GgufTensor(shape))
            tensor.parts.append((ours, share))
            if spec.expert is not None:
                tensor.shape = len(tensor.parts), *shape
    return layout
