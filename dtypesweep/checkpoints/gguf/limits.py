"""What llama.cpp cannot hold, so that no file is written that would compute something else."""

import math
from collections.abc import Iterator

from dtypesweep.checkpoints.gguf.model import architecture_name
from dtypesweep.errors import InputError
from dtypesweep.spec.architecture import Architecture
from dtypesweep.spec.blocks import Attention, Block, Experts, Mamba, Mamba2, Mlp, Recurrent
from dtypesweep.spec.master import Master
from dtypesweep.spec.model_types import MODEL_TYPES

_MOST_LAYERS = _MOST_EXPERTS = 512
# llama.cpp has one epsilon, where FalconMamba has two. Two this close compute nearly the same.
_EPSILON_GAP = 2e-5
_ANY_INNER_WIDTH = "nemotron_h", "falcon-h1"
_OF_ONE_KIND = "mamba", "mamba2", "llama", "granite", "granitemoe"
_WITH_BIASES = "llama", "granitehybrid", "nemotron_h"


def _block_obstacles(block: Block, model: Architecture, name: str) -> Iterator[str]:
    if isinstance(block, Recurrent) and block.biased:
        yield "biases on the projections (use_bias)"
    match block:
        case Attention(biased=True):
            if name not in _WITH_BIASES or block.heads * block.head_width != model.width:
                yield "biases in attention (attention_bias)"
        case Experts():
            if block.biased or block.expert.biased or any(mlp.biased for mlp in model.blocks(Mlp)):
                yield "biases beside experts (mlp_bias)"
            if block.count > _MOST_EXPERTS:
                yield f"more than {_MOST_EXPERTS} experts"
        case Mamba2():
            if block.delta_limit != (0, math.inf):
                yield "a limit on Δ (time_step_limit or dt_limit)"
            if block.norm == "before_gate":
                yield "norm_before_gate"
        case Mamba():
            if block.selection_norm and abs(model.mixer_epsilon - model.epsilon) > _EPSILON_GAP:
                yield "a mixer_rms_eps unlike layer_norm_epsilon"
    has_other_width = isinstance(block, Recurrent) and block.inner != 2 * model.width
    if has_other_width and name not in _ANY_INNER_WIDTH:
        yield "an inner width that is not twice the width (expand)"


def _layer_obstacles(model: Architecture, name: str) -> Iterator[str]:
    mlps, experts = model.blocks(Mlp), model.blocks(Experts)
    sizes = set(model.blocks(Block))
    if name == "nemotron_h" and not experts:  # Only its MLPs may differ from each other.
        sizes -= set(mlps)
    widths = {block.hidden for block in (*mlps, *(each.expert for each in experts))}
    if len(sizes) > len(set(map(type, sizes))) or (name == "jamba" and len(widths) > 1):
        yield "layers of one kind that differ in size"
    if name != "jamba" and len(experts) not in (0, len(mlps)):
        yield "layers with experts beside MLPs without"
    scans, attentions = model.blocks(Recurrent), model.blocks(Attention)
    if not (scans and attentions) and architecture_name(model) not in _OF_ONE_KIND:
        yield "a hybrid that lacks attention, or lacks Mamba layers"
    if model.depth > _MOST_LAYERS:
        yield f"more than {_MOST_LAYERS} layers"


def _obstacles(master: Master) -> Iterator[str]:
    if master.is_smoke:
        yield "the smoke block, which is no language model"
        return
    model = master.architecture
    name = MODEL_TYPES[model.family].gguf
    for block in model.blocks(Block):
        yield from _block_obstacles(block, model, name)
    yield from _layer_obstacles(model, name)


def refuse_unholdable(master: Master) -> None:
    if obstacle := next(_obstacles(master), None):
        raise InputError(
            f"{master.source}: GGUF, as llama.cpp runs it, has no place for {obstacle}"
        )
