"""A checkpoint's architecture. The tensors decide what they can, and the config gives the rest."""

import math
import re
from dataclasses import replace

from dtypesweep.checkpoints.config import (
    Config,
    as_written,
    positive_integer,
    rising_pair,
    small_number,
    true_or_false,
)
from dtypesweep.errors import InputError
from dtypesweep.spec.architecture import EMBEDDING, HEAD, Architecture, Shapes, layer_prefix

_LAYER = re.compile(r"backbone\.layers\.(\d+)\.")
_MIXER = f"{layer_prefix(0)}mixer."
_LIMITS = {"states": 512, "taps": 32, "width": 1 << 16, "inner": 1 << 18, "vocabulary": 1 << 24}
# Mamba-2's default in every dialect.
_USUAL_STATES = 128


def _normalises_selection(config: Config) -> bool:
    """Says whether Mamba's tensors are FalconMamba's, which no tensor shows."""
    named = config.families()
    classes = {key: str(value) for key, value in config.stated("classes").items()}
    votes = {key: family == "falcon_mamba" for key, family in named.items() if key == "model_type"}
    votes |= {key: True for key, names in classes.items() if "FalconMamba" in names}
    if config.value("selection_norm", true_or_false, False):
        return True
    if len(set(votes.values())) > 1:
        stated = config.stated("family") | config.stated("classes")
        raise config.error(f"{as_written(stated)} disagree: keep the right one")
    if not (votes or named or config.stated("selection_norm")) and config.stated("mixer_epsilon"):
        raise config.error("mixer_rms_eps is FalconMamba's: add a model_type to say what this is")
    return any(votes.values())


def _family(config: Config, is_mamba2: bool) -> str:
    falcon = _normalises_selection(config)
    family = "mamba2" if is_mamba2 else "falcon_mamba" if falcon else "mamba"
    if falcon and is_mamba2:
        raise config.error("it describes FalconMamba, and the tensors are Mamba-2's")
    for key, named in config.families().items():
        # Mistral calls its Mamba-2 `mamba`.
        if (named == "mamba2") != is_mamba2 and (key, named) != ("model_type", "mamba"):
            config.warn(f"{key} names {named}, but the tensors are {family}'s, and they decide")
    return family


def _groups(config: Config, heads: int, all_states: int) -> int:
    """The tensors show only groups × states, and that the groups share the heads evenly."""
    divisor = math.gcd(heads, all_states)
    possible = [count for count in range(1, divisor + 1) if divisor % count == 0]
    groups, states = (config.value(name, positive_integer, 0) for name in ("groups", "states"))
    fitting = [n for n in possible if groups in (0, n) and states in (0, all_states // n)]
    if not fitting:
        stated = as_written(config.stated("groups") | config.stated("states"))
        raise config.error(
            f"{stated} cannot fit the tensors, which have {heads} heads "
            f"and groups × states = {all_states}"
        )
    if len(fitting) == 1:
        return fitting[0]
    assumed = next((n for n in fitting if n * _USUAL_STATES == all_states), 1)
    config.warn(
        f"it states neither n_groups nor state_size, and the tensors allow {fitting} groups. "
        f"{assumed} is assumed; if that is wrong, so is every figure: add n_groups"
    )
    return assumed


def infer_architecture(shapes: Shapes, config: Config, source: str) -> Architecture:
    def size(name: str, axis: int, dimensions: int) -> int:
        if name not in shapes:
            raise InputError(f"{source} has no tensor {name!r}")
        if len(shapes[name]) != dimensions:
            raise InputError(f"{source}: {name!r} has the wrong shape, {list(shapes[name])}")
        return shapes[name][axis]

    is_mamba2 = len(shapes.get(f"{_MIXER}A_log", ())) == 1
    found = Architecture(
        _family(config, is_mamba2),
        width=size(EMBEDDING, 1, 2),
        inner=size(f"{_MIXER}out_proj.weight", 1, 2),
        layers=len({layer[1] for name in shapes if (layer := _LAYER.match(name))}),
        vocabulary=size(EMBEDDING, 0, 2),
        taps=size(f"{_MIXER}conv1d.weight", 2, 3),
        tied=HEAD not in shapes,
        bias=f"{_MIXER}in_proj.bias" in shapes,
        conv_bias=f"{_MIXER}conv1d.bias" in shapes,
        epsilon=config.value("epsilon", small_number, 1e-5),
        mixer_epsilon=config.value("mixer_epsilon", small_number, 1e-6),
    )
    if is_mamba2:
        heads, channels = size(f"{_MIXER}A_log", 0, 1), size(f"{_MIXER}conv1d.weight", 0, 3)
        if channels < found.inner + 2 or found.inner % heads:
            sizes = f"{heads} heads, {found.inner} channels and a convolution of {channels}"
            raise InputError(f"{source}: {sizes} make no Mamba-2 layer that is computed here")
        all_states = (channels - found.inner) // 2
        groups = _groups(config, heads, all_states)
        found = replace(
            found,
            heads=heads,
            groups=groups,
            states=all_states // groups,
            delta_limit=config.value("delta_limit", rising_pair, found.delta_limit),
            norm_before_gate=config.norm_before_gate(),
        )
    else:
        states, rank = size(f"{_MIXER}A_log", 1, 2), size(f"{_MIXER}dt_proj.weight", 1, 2)
        found = replace(found, states=states, rank=rank)
        if config.value("delta_limit", rising_pair, found.delta_limit) != found.delta_limit:
            config.warn(f"{as_written(config.stated('delta_limit'))} applies only to Mamba-2")
    _check_shapes(found, shapes, source)
    _warn_of_absences(found, config)
    return found


def _check_shapes(architecture: Architecture, shapes: Shapes, source: str) -> None:
    for name, limit in _LIMITS.items():
        if (size := getattr(architecture, name)) > limit:
            raise InputError(f"{source}: {name} is {size}, and the limit is {limit}")
    expected = architecture.shapes()
    for name, shape in expected.items():
        if name not in shapes:
            raise InputError(f"{source} has no tensor {name!r}")
        if shapes[name] != shape:
            raise InputError(f"{source}: {name!r} is {list(shapes[name])}, not {list(shape)}")
    if unknown := sorted(shapes.keys() - expected.keys()):
        raise InputError(f"{source}: {unknown[0]!r} is no part of a {architecture.family} model")


def _warn_of_absences(architecture: Architecture, config: Config) -> None:
    """Published configs hold stale sizes, but these may mean that tensors have been lost."""
    shown = {
        "layers": f"{architecture.layers} layer(s)",
        "bias": "biases on the projections" if architecture.bias else "no bias on the projections",
        "conv_bias": f"{'a' if architecture.conv_bias else 'no'} bias on the convolution",
    }
    for setting, fact in shown.items():
        held = getattr(architecture, setting)
        if wrong := {key: value for key, value in config.stated(setting).items() if value != held}:
            config.warn(f"{as_written(wrong)}, but the weights have {fact}, and they decide")
