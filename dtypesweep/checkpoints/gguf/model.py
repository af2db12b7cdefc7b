"""How llama.cpp names and shapes a Mamba model's tensors and settings, and what it cannot hold."""

import math

import gguf

from dtypesweep.errors import InputError
from dtypesweep.spec.architecture import Architecture, kind_of
from dtypesweep.spec.master import Master

_MOST_LAYERS = 512
# llama.cpp has one epsilon, where FalconMamba has two. Two this close compute nearly the same.
_EPSILON_GAP = 2e-5

Setting = int | float | bool


def architecture_name(architecture: Architecture) -> str:
    return "mamba2" if architecture.family == "mamba2" else "mamba"


def refuse_unholdable(master: Master) -> None:
    model = master.architecture
    two_epsilons = abs(model.mixer_epsilon - model.epsilon) > _EPSILON_GAP
    obstacles = {
        "the smoke block, which is no language model": master.is_smoke,
        "biases on the projections (use_bias)": model.bias,
        "a limit on Δ (time_step_limit or dt_limit)": model.delta_limit != (0, math.inf),
        "norm_before_gate": model.norm_before_gate,
        "a mixer_rms_eps unlike layer_norm_epsilon": model.family == "falcon_mamba"
        and two_epsilons,
        "an inner width that is not twice the width (expand)": model.inner != 2 * model.width,
        f"more than {_MOST_LAYERS} layers": model.layers > _MOST_LAYERS,
    }
    if found := [obstacle for obstacle, present in obstacles.items() if present]:
        raise InputError(
            f"{master.source}: GGUF, as llama.cpp runs it, has no place for {found[0]}"
        )


def settings(model: Architecture) -> dict[str, Setting]:
    """Gives those that decide the maths, by their keys after the architecture's name."""
    shared: dict[str, Setting] = {
        "embedding_length": model.width,
        "block_count": model.layers,
        "attention.layer_norm_rms_epsilon": model.epsilon,
        "ssm.conv_kernel": model.taps,
        "ssm.inner_size": model.inner,
        "ssm.state_size": model.states,
        "ssm.time_step_rank": model.heads or model.rank,
    }
    if model.family == "mamba2":
        return shared | {"ssm.group_count": model.groups}
    return shared | {"ssm.dt_b_c_rms": model.family == "falcon_mamba"}


def tensor_layout(model: Architecture) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Maps each tensor's name here to its name and shape in the file."""
    known = gguf.MODEL_ARCH.MAMBA2 if model.family == "mamba2" else gguf.MODEL_ARCH.MAMBA
    names, layout = gguf.get_tensor_name_map(known, model.layers), {}
    for name, shape in model.shapes().items():
        kind = kind_of(name)
        if kind == "conv1d":
            shape = shape[0], shape[2]
        elif model.family == "mamba2" and kind in ("A_log", "D"):
            shape = model.heads, 1
        elif name.endswith("mixer.norm.weight"):
            shape = model.groups, model.inner // model.groups
        theirs = names.get_name(name.replace("dt_bias", "dt_proj.bias"), (".weight", ".bias"))
        assert theirs, name
        layout[name] = theirs, shape
    return layout
