"""A block's sizes from its tensors, and its other settings from the config."""

import math
from dataclasses import dataclass, replace

from dtypesweep.checkpoints.config import (
    Config,
    as_written,
    positive_integer,
    positive_number,
    positive_numbers,
    rising_pair,
    true_or_false,
)
from dtypesweep.errors import InputError
from dtypesweep.spec.architecture import Branch
from dtypesweep.spec.blocks import Attention, Block, Experts, Mamba, Mamba2, Mlp, Recurrent
from dtypesweep.spec.tensors import Shapes

_NO_LIMIT = 0.0, math.inf
_NO_FACTORS: tuple[float, ...] = 1.0, 1.0


@dataclass(frozen=True)
class Held:
    """The shapes of a checkpoint's tensors, named from `prefix` on."""

    shapes: Shapes
    source: str
    prefix: str = ""

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.shapes

    def within(self, name: str) -> "Held":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def shape(self, name: str, dimensions: int) -> tuple[int, ...]:
        name = self.prefix + name
        if name not in self.shapes:
            raise InputError(f"{self.source} has no tensor {name!r}")
        if len(shape := self.shapes[name]) != dimensions:
            raise InputError(f"{self.source}: {name!r} has the wrong shape, {list(shape)}")
        return shape

    def biased(self, *matrices: str) -> tuple[str, ...]:
        return tuple(name for name in matrices if f"{name}.bias" in self)


def _quoted(config: Config, *settings: str) -> str:
    """Gives what the config states for these settings, for a message."""
    return as_written({k: v for name in settings for k, v in config.stated(name).items()})


def _groups(config: Config, heads: int, all_states: int) -> int:
    """The tensors show only groups × states, and that the groups share the heads evenly."""
    divisor = math.gcd(heads, all_states)
    possible = [count for count in range(1, divisor + 1) if divisor % count == 0]
    groups, states = (config.value(name, positive_integer, 0) for name in ("groups", "states"))
    fitting = [n for n in possible if groups in (0, n) and states in (0, all_states // n)]
    if not fitting:
        stated = _quoted(config, "groups", "states")
        raise config.error(
            f"{stated} cannot fit the tensors, which have {heads} heads "
            f"and groups × states = {all_states}"
        )
    if len(fitting) == 1:
        return fitting[0]
    usual = config.defaults
    if usual.groups in fitting and all_states // usual.groups in usual.states:
        return usual.groups
    raise config.error(
        f"it states neither n_groups nor state_size, and the tensors allow {fitting} groups, but "
        f"not the default of {usual.library} ({usual.groups} of {usual.states[0]} states): "
        "add n_groups"
    )


def _recurrent(held: Held, config: Config) -> tuple[int, int, bool, tuple[str, ...]]:
    """Gives the inner width, the taps, and the biases."""
    biased = held.biased("in_proj", "out_proj")
    if not config.hybrid:  # which has both biases or neither
        biased = ("in_proj", "out_proj") * ("in_proj" in biased)
    inner, taps = held.shape("out_proj.weight", 2)[1], held.shape("conv1d.weight", 3)[2]
    return inner, taps, "conv1d.bias" in held, biased


def _mamba(kind: Mamba, held: Held, config: Config) -> Mamba:
    inner, taps, conv_bias, biased = _recurrent(held, config)
    states, rank = held.shape("A_log", 2)[1], held.shape("dt_proj.weight", 2)[1]
    if config.value("delta_limit", rising_pair, _NO_LIMIT) != _NO_LIMIT:
        config.warn(f"{_quoted(config, 'delta_limit')} applies only to Mamba-2")
    return Mamba(inner, states, taps, conv_bias, biased, rank, kind.selection_norm)


def _mamba2(held: Held, config: Config) -> Mamba2:
    inner, taps, conv_bias, biased = _recurrent(held, config)
    (heads,), channels = held.shape("A_log", 1), held.shape("conv1d.weight", 3)[0]
    if channels < inner + 2 or inner % heads:
        sizes = f"{heads} heads, {inner} channels and a convolution of {channels}"
        raise InputError(f"{held.source}: {sizes} make no Mamba-2 layer that is computed here")
    all_states = (channels - inner) // 2
    groups = _groups(config, heads, all_states)
    limit = config.value("delta_limit", rising_pair, _NO_LIMIT)
    factors = config.own("ssm_multipliers", positive_numbers(5), Mamba2.factors)
    block = Mamba2(inner, all_states // groups, taps, conv_bias, biased, heads, groups, limit)
    if not config.own("mamba_rms_norm", true_or_false, True):
        return replace(block, norm=None, factors=factors)
    before = config.own("mamba_norm_before_gate", true_or_false, config.norm_before_gate())
    return replace(block, norm="before_gate" if before else "after_gate", factors=factors)


def _with_rope(block: Attention, config: Config) -> Attention:
    if (
        not config.model_type.rotary_share
        or config.own("position_embedding_type", str, "rope") != "rope"
    ):
        return block
    # transformers rounds an odd count up to whole pairs, but keeps it in the frequencies.
    count = int(block.head_width * config.rotary_share())
    if not 0 < (rotated := count + count % 2) <= block.head_width:
        raise config.error(f"heads of width {block.head_width} cannot be rotated in pairs")
    base = config.value("rope_theta", positive_number, 1e4) ** (rotated / count)
    return replace(block, rotated=rotated, base=base, rope_scaling=config.rope_scaling())


def _attention(held: Held, config: Config) -> Attention:
    queries, keys = (held.shape(f"{name}_proj.weight", 2)[0] for name in "qk")
    settings = "num_attention_heads", "num_key_value_heads", "head_width"
    heads, kv_heads, width = (config.value(name, positive_integer, 0) for name in settings)
    if not (heads or width):
        raise config.error("no tensor shows attention's heads: add num_attention_heads")
    width = width or max(queries // heads, 1)
    found = queries // width, keys // width
    if queries % keys or keys % width or (heads or found[0], kv_heads or found[1]) != found:
        stated = _quoted(config, *settings)
        raise config.error(f"{stated} cannot fit q_proj's {queries} rows and k_proj's {keys}")
    scale = config.own("attention_multiplier", positive_number, width**-0.5)
    scale *= config.factor("key_multiplier")
    biased = held.biased("q_proj", "k_proj", "v_proj", "o_proj")
    return _with_rope(Attention(*found, width, scale, biased=biased), config)


def _mlp(kind: Mlp, held: Held) -> Mlp:
    matrices = (name.removesuffix(".weight") for name in kind.tensors(1))
    hidden = held.shape(f"{kind.down}.weight", 2)[1]
    return replace(kind, hidden=hidden, biased=held.biased(*matrices))


def _experts(kind: Experts, held: Held, config: Config) -> Experts:
    count = held.shape(f"{kind.router}.weight", 2)[0]
    if not config.stated("num_experts_per_tok"):
        raise config.error(
            "no tensor shows how many experts a token takes: add num_experts_per_tok"
        )
    routing = replace(
        kind.routing,
        normalised=config.own("norm_topk_prob", true_or_false, kind.routing.normalised),
        chosen=config.value("num_experts_per_tok", positive_integer, 0),
        groups=config.own("n_group", positive_integer, 1),
        kept_groups=config.own("topk_group", positive_integer, 1),
        factor=config.factor("routed_scaling_factor"),
    )
    size, uneven = divmod(count, routing.groups)
    too_many = routing.kept_groups > routing.groups or routing.chosen > routing.kept_groups * size
    if uneven or too_many or (size < 2 and routing.groups > 1):
        stated = _quoted(config, "num_experts_per_tok", "n_group", "topk_group")
        raise config.error(f"{stated} cannot fit the router's {count} experts")
    latent = "fc1_latent_proj.weight"
    return replace(
        kind,
        expert=_mlp(kind.expert, held.within("experts.0")),
        routing=routing,
        count=count,
        latent=held.shape(latent, 2)[0] if latent in held else 0,
        biased=held.biased("fc1_latent_proj", "fc2_latent_proj"),
    )


def infer_branch(name: str, kind: Block, layer: Held, config: Config) -> Branch:
    held, factor = layer.within(name), config.factor
    block: Block
    before = after = 1.0
    match kind:
        case Recurrent():
            block = _mamba(kind, held, config) if isinstance(kind, Mamba) else _mamba2(held, config)
            before, after = factor("ssm_in_multiplier"), factor("ssm_out_multiplier")
        case Attention():
            block = _attention(held, config)
            before, after = factor("attention_in_multiplier"), factor("attention_out_multiplier")
        case Mlp():
            gate_factor, after = config.own("mlp_multipliers", positive_numbers(2), _NO_FACTORS)
            block = replace(_mlp(kind, held), gate_factor=gate_factor)
        case Experts():
            block = _experts(kind, held, config)
    return Branch(name, block, before, after * factor("residual_multiplier"))
