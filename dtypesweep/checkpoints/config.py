"""What a checkpoint's config states, in any dialect or mixture of dialects.

The dialects are those of transformers, the original mamba_ssm (with its `ssm_cfg`),
flash-linear-attention, Mistral's params.json and MLX.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from dtypesweep.errors import InputError
from dtypesweep.files import Json
from dtypesweep.spec.model_types import MAMBA_ONLY, MODEL_TYPES
from dtypesweep.spec.rope import UNSCALED, RopeScaling

Value = TypeVar("Value")

QUANTISED = "the checkpoint is quantised already: name the one that it was made from"
_MIXER = "ssm_cfg"
_ROTARY = "rope_parameters", "rope_scaling"
# Every key for each setting. A key counts at the top of the config, and within those objects.
# A setting that has only one key goes by that key, and is not listed.
_KEYS = {
    "family": ("model_type", "layer"),
    "classes": ("architectures",),
    "selection_norm": ("use_bcdt_rms",),
    "layers": ("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
    "groups": ("n_groups", "ngroups", "num_groups", "mamba_n_groups", "mamba_num_groups"),
    "states": ("state_size", "d_state", "ssm_state_size", "mamba_d_state"),
    "tied": ("tie_word_embeddings", "tie_embeddings"),
    "bias": ("use_bias", "bias", "mamba_proj_bias"),
    "conv_bias": ("use_conv_bias", "conv_bias", "mamba_conv_bias"),
    "epsilon": ("layer_norm_epsilon", "norm_eps", "norm_epsilon", "rms_norm_eps", "layer_norm_eps"),
    "mixer_epsilon": ("mixer_rms_eps",),
    "delta_limit": ("time_step_limit", "dt_limit", "mamba_dt_limit"),
    "weights_file": ("transformers_weights",),
    "head_width": ("head_dim", "attention_head_dim"),
    "experts": ("num_local_experts", "n_routed_experts", "num_experts"),
    "layer_kinds": ("layer_types", "layers_block_type"),
    "rope_type": ("rope_type", "type"),
}
# Keys that change the maths, with the only values that are computed here.
_ONLY_VALUES: dict[str, tuple[object, ...]] = {
    "rms_norm": (True,),
    "rmsnorm": (True,),
    "D_has_hdim": (False,),
    "d_intermediate": (0,),
    "attn_layer_idx": ([],),
    "attn": ({},),
    "hidden_act": ("silu", "swish"),
    "activation": ("silu", "swish"),
}
# The same, for models that have more than Mamba blocks.
_ONLY_HYBRID_VALUES: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("sliding_window", "attention_chunk_size", "clip_qkv", "no_rope_layers"), ()),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping"), ()),
    **dict.fromkeys(("rope_interleaved", "rope_traditional", "use_qk_norm", "alibi"), (False,)),
    **dict.fromkeys(("is_causal", "mamba_use_mlp"), (True,)),
    "mamba_hidden_act": ("silu", "swish"),
    "mlp_hidden_act": ("relu2",),
    "normalization_function": ("rmsnorm",),
    "position_embedding_type": ("nope", "rope"),
}
# For each kind of RoPE that is computed, its keys and the fields of RopeScaling that they fill.
_ROPE_KEYS: dict[str, dict[str, str]] = {
    "default": {},
    "linear": {"factor": "factor"},
    "llama3": {
        "factor": "factor",
        "original_max_position_embeddings": "context",
        "low_freq_factor": "slow_turns",
        "high_freq_factor": "fast_turns",
    },
}
_LAYER_KINDS = {"mamba", "linear_attention", "attention", "full_attention", "hybrid", "mlp", "moe"}
_FAMILIES = {name: name for name in MODEL_TYPES}
_FAMILIES |= {"Mamba1": "mamba", "Mamba2": "mamba2"}
# Both libraries write `model_type`, so only their other keys tell their configs apart.
_FLA_KEYS = {"fuse_norm", "fuse_cross_entropy", "fuse_linear_cross_entropy", "use_l2warp"}
_FLA_KEYS |= {"norm_eps", "dt_limit", "rmsnorm", "D_has_hdim"}
_TRANSFORMERS_KEYS = {"layer_norm_epsilon", "time_step_limit"}


def positive_integer(value: object) -> int:
    if type(value) is not int or value < 1:
        raise ValueError("must be a positive integer")
    return value


def small_number(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= 1:
        raise ValueError("must be a number from 0 to 1")
    return float(value)


def positive_number(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e38:
        raise ValueError("must be a positive number")
    return float(value)


def positive_numbers(count: int) -> Callable[[object], tuple[float, ...]]:
    def parse(value: object) -> tuple[float, ...]:
        if not isinstance(value, list) or len(value) != count:
            raise ValueError(f"must be a list of {count} numbers")
        return tuple(map(positive_number, value))

    return parse


def true_or_false(value: object) -> bool:
    if value not in (True, False):
        raise ValueError("must be true or false")
    return bool(value)


def rising_pair(value: object) -> tuple[float, float]:
    match value or [0, math.inf]:
        case [int() | float() as low, int() | float() as high] if 0 <= low <= min(high, 1e30):
            return float(low), float(high) if high < 1e30 else math.inf
    raise ValueError("must be two numbers, rising from 0 or more")


def as_written(stated: dict[str, object]) -> str:
    return " and ".join(f"{key} = {str(value)[:60]}" for key, value in stated.items())


def describes_a_model(content: Json) -> bool:
    known = {_MIXER, "norm_before_gate", *(key for keys in _KEYS.values() for key in keys)}
    return bool(content.keys() & known - set(_KEYS["rope_type"]))


@dataclass(frozen=True, kw_only=True)
class Defaults:
    """What the library that wrote a config takes where the config is silent."""

    library: str
    tied: bool
    groups: int = 1
    # mamba_ssm has two: Mamba-2's, and Mamba's, which a config that names no layer gets.
    states: tuple[int, ...] = (128,)


class Config:
    def __init__(self, content: Json, path: Path, warn: Callable[[str], None]) -> None:
        self._path, self._warn, self._remarks = path, warn, set[str]()
        entries = dict(content)
        for outer in _MIXER, *_ROTARY:
            if not isinstance(inner := content.get(outer) or {}, dict):
                raise self.error(f"{outer} must be an object")
            entries |= {f"{outer}.{key}": value for key, value in inner.items()}
        self._entries = {key: value for key, value in entries.items() if value is not None}
        for key, name in self.stated("family").items():
            if str(name) not in _FAMILIES:
                known = ", ".join(MODEL_TYPES)
                raise self.error(f"{key} {str(name)[:60]!r} is not one of {known}")
        # The tensors and the other keys decide among the types that have only Mamba blocks.
        self.hybrid = next((n for n in self.families().values() if n not in MAMBA_ONLY), None)
        self.model_type = MODEL_TYPES[self.hybrid or "mamba"]
        self.defaults = self._defaults()
        if quantised := self._under("quantization_config", "quantization"):
            raise self.error(f"it has {next(iter(quantised))}, so {QUANTISED}")
        self.refuse_other_values(_ONLY_VALUES)
        if self.hybrid:
            self._refuse_other_hybrids()

    def _defaults(self) -> Defaults:
        keys, family = self._entries.keys(), self.families().get("model_type")
        if not self.hybrid:
            if "dim" in keys:
                return Defaults(library="mistral-inference", tied=False)
            if _MIXER in keys or family is None:
                states = (128,) if "mamba2" in self.families().values() else (128, 16)
                return Defaults(library="mamba_ssm", tied=True, states=states)
            if keys & _FLA_KEYS:
                return Defaults(library="flash-linear-attention", tied=True)
        kind = MODEL_TYPES[family] if family else self.model_type
        groups, size = kind.groups_and_states
        return Defaults(library="transformers", tied=kind.tied, groups=groups, states=(size,))

    def refuse_other_values(self, only: dict[str, tuple[object, ...]]) -> None:
        for name, allowed in only.items():
            for key, value in self.stated(name).items():
                if value not in allowed:
                    raise self.error(f"{as_written({key: value})} is not supported")

    def _refuse_other_hybrids(self) -> None:
        self.refuse_other_values(_ONLY_HYBRID_VALUES)
        for other in MODEL_TYPES.values():
            foreign = other.own_keys.keys() - self.model_type.own_keys.keys()
            factors = (key for key in foreign if "multiplier" in key or "scaling" in key)
            self.refuse_other_values({key: (other.own_keys[key],) for key in sorted(factors)})
        for key, kinds in self.stated("layer_kinds").items():
            listed = map(str, kinds) if isinstance(kinds, list) else [str(kinds)]
            if unknown := sorted(set(listed) - _LAYER_KINDS):
                raise self.error(f"{key} has {unknown[0][:60]!r}, which is not supported")

    def rope_scaling(self) -> RopeScaling:
        """Refuses every key that is not computed, since a scaling need not name its type."""
        self.refuse_other_values({"rope_type": tuple(_ROPE_KEYS)})
        kind = self.value("rope_type", str, "default")
        computed = {"rope_theta", "partial_rotary_factor", *_KEYS["rope_type"], *_ROPE_KEYS[kind]}
        computed.add("original_max_position_embeddings")
        if self._entries.get("rope_scaling") and [*self.stated("rope_theta")] == [
            "rope_parameters.rope_theta"
        ]:
            raise self.error(
                "transformers ignores rope_parameters beside rope_scaling: merge the two"
            )
        for key, value in self._entries.items():
            outer, _, inner = key.partition(".")
            if outer in _ROTARY and inner and inner not in computed:
                raise self.error(f"{as_written({key: value})} is not supported")
        fields = {}
        for key, name in _ROPE_KEYS[kind].items():
            fields[name] = self.value(key, positive_number, 0.0)
            if name == "context":
                fields[name] = fields[name] or self.value(
                    "max_position_embeddings", positive_number, 0.0
                )
            if not fields[name]:
                raise self.error(f"rope_type {kind} needs {key}")
        scaling = RopeScaling(**fields)
        if scaling.fast_turns <= scaling.slow_turns:
            raise self.error("high_freq_factor must be more than low_freq_factor")
        return UNSCALED if scaling.factor == 1 else scaling

    def rotary_share(self) -> float:
        """transformers obeys partial_rotary_factor only within the RoPE settings, and for Bamba."""
        share = self.model_type.rotary_share
        if share == 1:
            self.refuse_other_values({"partial_rotary_factor": (1,)})
            return share
        key = next((k for k in self.stated("partial_rotary_factor") if "." in k), None)
        return self.value(key, small_number, share) if key else share

    def error(self, complaint: str) -> InputError:
        return InputError(f"{self._path}: {complaint}")

    def warn(self, remark: str) -> None:
        if remark not in self._remarks:  # every layer of a hybrid may give the same
            self._remarks.add(remark)
            self._warn(f"{self._path}: {remark}")

    def _under(self, *names: str) -> dict[str, object]:
        prefixes = "", *(f"{outer}." for outer in (_MIXER, *_ROTARY))
        keys = (prefix + name for name in names for prefix in prefixes)
        return {key: self._entries[key] for key in keys if key in self._entries}

    def stated(self, setting: str) -> dict[str, object]:
        """Gives every key that gives this setting, with its value as written."""
        return self._under(*_KEYS.get(setting, (setting,)))

    def value(self, setting: str, parse: Callable[[object], Value], default: Value) -> Value:
        """Gives the one value on which all of a setting's keys agree."""
        values = set()
        for key, written in self.stated(setting).items():
            try:
                values.add(parse(written))
            except ValueError as error:
                raise self.error(f"{key} {error}, not {repr(written)[:60]}") from error
        if len(values) > 1:
            raise self.error(f"{as_written(self.stated(setting))} disagree: keep the right one")
        return values.pop() if values else default

    def own(self, key: str, parse: Callable[[object], Value], otherwise: Value) -> Value:
        """Reads a key that only some types obey. For the other types, it gives `otherwise`."""
        defaults = self.model_type.own_keys
        return self.value(key, parse, parse(defaults[key])) if key in defaults else otherwise

    def factor(self, key: str) -> float:
        return self.own(key, positive_number, 1.0)

    def families(self) -> dict[str, str]:
        """Gives the family that each key names."""
        return {key: _FAMILIES[str(name)] for key, name in self.stated("family").items()}

    def norm_before_gate(self) -> bool:
        """transformers once wrote this key, as true, and has always ignored it. Others obey it."""
        keys = self._entries.keys()
        if "model_type" in keys and not keys & _FLA_KEYS:
            return self._entries.get(f"{_MIXER}.norm_before_gate") is True
        obeyed = self.value("norm_before_gate", true_or_false, False)
        if obeyed and keys & _FLA_KEYS and keys & _TRANSFORMERS_KEYS:
            self.warn(
                "it mixes the keys of transformers and flash-linear-attention. norm_before_gate "
                "is obeyed, as the latter does; remove it if transformers trained this model"
            )
        return obeyed
