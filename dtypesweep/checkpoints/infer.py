"""A checkpoint's architecture. The tensors decide what they can, and the config gives the rest."""

from dtypesweep.checkpoints.completeness import require_complete
from dtypesweep.checkpoints.config import (
    Config,
    as_written,
    positive_integer,
    small_number,
    true_or_false,
)
from dtypesweep.checkpoints.infer_blocks import Held, infer_branch
from dtypesweep.errors import InputError
from dtypesweep.spec.architecture import Architecture, Layer, Sublayer
from dtypesweep.spec.blocks import Block
from dtypesweep.spec.model_types import MODEL_TYPES, Branches, ModelType
from dtypesweep.spec.tensors import HEAD, Shapes, layer_of

_LIMITS = {"states": 512, "taps": 32, "width": 1 << 16, "inner": 1 << 18, "vocabulary": 1 << 24}
_LIMITS |= {"head_width": 256, "count": 1024}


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


def _layer(model_type: ModelType, held: Held, config: Config) -> Layer:
    def evidence(branches: Branches) -> tuple[int, int]:
        """The choice with the most tensors present wins, so that a lost one is missed by name."""
        wanted = (f"{name}.{own}" for name, kind in branches.items() for own in kind.tensors(1))
        return sum(name in held for name in wanted), -len(branches)

    def sublayer(norm: str, choices: tuple[Branches, ...]) -> Sublayer:
        branches = max(choices, key=evidence).items()
        return Sublayer(norm, tuple(infer_branch(*each, held, config) for each in branches))

    return tuple(sublayer(*each) for each in model_type.sublayers.items())


def infer_architecture(shapes: Shapes, config: Config, source: str) -> Architecture:
    names, held = config.model_type.names, Held(shapes, source)
    layers, depth = held.within(f"{names.root}.layers"), len({*map(layer_of, shapes)} - {None})
    vocabulary, width = held.shape(names.embedding_weight, 2)
    epsilon = config.value("epsilon", small_number, config.model_type.epsilon)
    if family := config.hybrid:
        found = [_layer(config.model_type, layers.within(str(i)), config) for i in range(depth)]
    else:
        family = _family(config, len(shapes.get(f"{layers.prefix}0.mixer.A_log", ())) == 1)
        found = [_layer(MODEL_TYPES[family], layers.within("0"), config)] * depth
    architecture = Architecture(
        family,
        width,
        vocabulary,
        tuple(found),
        tied=HEAD not in shapes,
        epsilon=epsilon,
        mixer_epsilon=epsilon
        if config.hybrid
        else config.value("mixer_epsilon", small_number, 1e-6),
        embedding_factor=config.factor("embedding_multiplier"),
        logit_factor=config.factor("lm_head_multiplier") / config.factor("logits_scaling"),
        names=names,
        context=config.value("max_position_embeddings", positive_integer, None)
        if config.hybrid
        else None,
    )
    _check_shapes(architecture, shapes, source)
    require_complete(architecture, config)
    return architecture


def _check_shapes(architecture: Architecture, shapes: Shapes, source: str) -> None:
    for part in architecture, *architecture.blocks(Block):
        for name, limit in _LIMITS.items():
            if (size := getattr(part, name, 0)) > limit:
                what = "the count of experts" if name == "count" else name
                raise InputError(f"{source}: {what} is {size}, and the limit is {limit}")
    for name, spec in architecture.tensors.items():
        if name not in shapes:
            raise InputError(f"{source} has no tensor {name!r}")
        if shapes[name] != spec.shape:
            raise InputError(f"{source}: {name!r} is {list(shapes[name])}, not {list(spec.shape)}")
    if unknown := sorted(shapes.keys() - architecture.tensors.keys()):
        raise InputError(f"{source}: {unknown[0]!r} is no part of a {architecture.family} model")
