"""A checkpoint's architecture. The tensors decide what they can, and the config gives the rest."""

from dtypesweep.checkpoints.completeness import require_complete
from dtypesweep.checkpoints.dialects import CheckpointConfig
from dtypesweep.checkpoints.infer_blocks import FoundShapes, infer_block
from dtypesweep.errors import InputError
from dtypesweep.spec.architecture import Architecture, Branch, Layer, Sublayer
from dtypesweep.spec.blocks import Block, Experts
from dtypesweep.spec.config import as_written, positive_integer, small_number, true_or_false
from dtypesweep.spec.model_type import Branches, ModelType
from dtypesweep.spec.tensors import HEAD, Shapes, layer_of
from dtypesweep.spec.types import MODEL_TYPES

_LIMITS = {"states": 512, "taps": 32, "width": 1 << 16, "inner": 1 << 18, "vocabulary": 1 << 24}
_LIMITS |= {"head_width": 256, "count": 1024}


def _normalises_selection(config: CheckpointConfig) -> bool:
    """Says whether Mamba's tensors are FalconMamba's, which no tensor shows."""
    named = config.families()
    classes = {key: str(value) for key, value in config.stated("classes").items()}
    votes = {key: family == "falcon_mamba" for key, family in named.items() if key == "model_type"}
    votes |= {key: True for key, names in classes.items() if "FalconMamba" in names}
    if config.value("selection_norm", true_or_false, False):
        return True
    if len(set(votes.values())) > 1:
        stated = config.stated("family", "classes")
        raise config.error(f"{as_written(stated)} disagree: keep the right one")
    if not (votes or named or config.stated("selection_norm")) and config.stated("mixer_epsilon"):
        raise config.error("mixer_rms_eps is FalconMamba's: add a model_type to say what this is")
    return any(votes.values())


def _family(config: CheckpointConfig, is_mamba2: bool) -> str:
    falcon = _normalises_selection(config)
    family = "mamba2" if is_mamba2 else "falcon_mamba" if falcon else "mamba"
    if falcon and is_mamba2:
        raise config.error("it describes FalconMamba, and the tensors are Mamba-2's")
    for key, named in config.families().items():
        # Mistral calls its Mamba-2 `mamba`.
        if (named == "mamba2") != is_mamba2 and (key, named) != ("model_type", "mamba"):
            config.warn(f"{key} names {named}, but the tensors are {family}'s, and they decide")
    return family


def _layer(model_type: ModelType, found: FoundShapes, config: CheckpointConfig) -> Layer:
    def evidence(branches: Branches) -> tuple[int, int]:
        """The choice with the most tensors present wins, so that a lost one is missed by name."""
        wanted = (f"{name}.{part}" for name, kind in branches.items() for part in kind.tensors(1))
        return sum(name in found for name in wanted), -len(branches)

    def sublayer(norm: str, choices: tuple[Branches, ...]) -> Sublayer:
        kinds = max(choices, key=evidence).items()
        branches = (Branch(k, infer_block(kind, found.within(k), config)) for k, kind in kinds)
        return Sublayer(norm, tuple(branches))

    return tuple(sublayer(norm, choices) for norm, choices in model_type.sublayers.items())


def infer_architecture(shapes: Shapes, config: CheckpointConfig, source: str) -> Architecture:
    model_type = config.model_type
    names = config.model_type.names
    found = FoundShapes(shapes, source)
    in_layers, depth = found.within(f"{names.root}.layers"), len({*map(layer_of, shapes)} - {None})
    vocabulary, width = found.shape(names.embedding_weight, 2)
    epsilon = config.value("epsilon", small_number, model_type.epsilon)
    if model_type.only_mamba:
        is_mamba2 = len(shapes.get(f"{in_layers.prefix}0.mixer.A_log", ())) == 1
        model_type = MODEL_TYPES[_family(config, is_mamba2)]
        layers = (_layer(model_type, in_layers.within("0"), config),) * depth
        mixer_epsilon, context = config.value("mixer_epsilon", small_number, 1e-6), None
    else:
        layers = tuple(_layer(model_type, in_layers.within(str(i)), config) for i in range(depth))
        mixer_epsilon = epsilon
        context = config.value("max_position_embeddings", positive_integer, None)
    architecture = Architecture(
        family=model_type.name,
        width=width,
        vocabulary=vocabulary,
        layers=layers,
        tied=HEAD not in shapes,
        epsilon=epsilon,
        mixer_epsilon=mixer_epsilon,
        names=names,
        context=context,
    )
    architecture = model_type.configure(architecture, config)
    _check_routing(architecture, config)
    _check_shapes(architecture, shapes, source)
    require_complete(architecture, config)
    return architecture


def _check_routing(architecture: Architecture, config: CheckpointConfig) -> None:
    for experts in architecture.blocks(Experts):
        routing = experts.routing
        size, uneven = divmod(experts.count, routing.groups)
        kept = routing.kept_groups
        too_many = kept > routing.groups or routing.chosen > kept * size
        if uneven or too_many or (size < 2 and routing.groups > 1):
            stated = as_written(config.stated("num_experts_per_tok", "n_group", "topk_group"))
            raise config.error(f"{stated} cannot fit the router's {experts.count} experts")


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
