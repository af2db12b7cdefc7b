"""Splits tensors that stack all of a layer's experts into a matrix for each."""

import re

from dtypesweep.checkpoints.tensor_file import FloatTensor
from dtypesweep.errors import InputError

# The end of a stack's name, as Granite's files and transformers' modules have it, to the matrices
# among which each expert's rows are shared.
_STACKS = {
    "block_sparse_moe.input_linear.weight": ("input_linear",),
    "block_sparse_moe.output_linear.weight": ("output_linear",),
    "block_sparse_moe.experts.gate_up_proj": ("input_linear",),
    "block_sparse_moe.experts.down_proj": ("output_linear",),
    "feed_forward.experts.gate_up_proj": ("gate_proj", "up_proj"),
    "feed_forward.experts.down_proj": ("down_proj",),
    "mixer.experts.up_proj": ("up_proj",),
    "mixer.experts.down_proj": ("down_proj",),
    # MLX's names.
    "block_sparse_moe.switch_mlp.gate_proj.weight": ("gate_proj",),
    "block_sparse_moe.switch_mlp.up_proj.weight": ("up_proj",),
    "block_sparse_moe.switch_mlp.down_proj.weight": ("down_proj",),
    "feed_forward.switch_mlp.gate_proj.weight": ("gate_proj",),
    "feed_forward.switch_mlp.up_proj.weight": ("up_proj",),
    "feed_forward.switch_mlp.down_proj.weight": ("down_proj",),
    "mixer.switch_mlp.fc1.weight": ("up_proj",),
    "mixer.switch_mlp.fc2.weight": ("down_proj",),
}
_IN_A_LAYER = re.compile(r"(\w+\.layers\.\d+\.)((\w+)\..*)")


def unstacked(model: dict[str, FloatTensor], source: str) -> dict[str, FloatTensor]:
    tensors: dict[str, FloatTensor] = {}

    def add(name: str, tensor: FloatTensor) -> None:
        if tensors.setdefault(name, tensor) != tensor:
            raise InputError(f"{source} has two tensors that stand for {name!r}")

    for name, tensor in model.items():
        found = _IN_A_LAYER.fullmatch(name)
        if not (found and (matrices := _STACKS.get(found[2]))):
            add(name.replace("moe.router.weight", "moe.router.layer.weight"), tensor)
            continue
        if len(tensor.shape) != 3 or tensor.shape[1] % len(matrices):
            raise InputError(f"{source}: {name!r} has the wrong shape, {list(tensor.shape)}")
        rows = tensor.shape[1] // len(matrices)
        for expert in range(tensor.shape[0]):
            for place, matrix in enumerate(matrices):
                own = f"{found[1]}{found[3]}.experts.{expert}.{matrix}.weight"
                add(own, tensor.matrix(expert, place * rows, rows))
    return tensors
