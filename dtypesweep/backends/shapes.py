"""Operations that are about to be run, described just well enough to compile them ahead."""

from dataclasses import dataclass

from dtypesweep.formats.storage import Storage


@dataclass(frozen=True)
class EncodeShape:
    storage: Storage


@dataclass(frozen=True)
class RoundColumnsShape:
    storage: Storage


@dataclass(frozen=True)
class EmbedShape:
    storage: Storage


@dataclass(frozen=True)
class LinearShape:
    storage: Storage
    tokens: int
    rows: int
    columns: int
    # None stands for the backend's own set of kernels.
    kernels: str | None = None
    # Of the convolution that `linear_and_conv` adds.
    conv_taps: int = 0
    # Of `linear_by_expert`, whose `tokens` are pairs.
    experts: int = 0
    # As `Backend.with_coarse_linears` runs it.
    is_coarse: bool = False


@dataclass(frozen=True)
class ConvShape:
    taps: int
    length: int


@dataclass(frozen=True)
class ScanShape:
    states: int
    shared_decay: bool
    length: int
    kernels: str | None = None
    # Of every sequence.
    channels: int = 1
    by_delta_rule: bool = False


@dataclass(frozen=True)
class LinearAndScanShape:
    storage: Storage
    columns: int
    states: int


@dataclass(frozen=True)
class RoundedScanShape:
    storage: Storage
    states: int


@dataclass(frozen=True)
class AttentionShape:
    head_width: int
    # Tokens × the query heads that share a KV head.
    queries: int


@dataclass(frozen=True)
class CoarseGramShape:
    kernels: str | None = None


# An operator that has only one variant is given by its name, such as "rmsnorm".
Shape = (
    EncodeShape
    | RoundColumnsShape
    | EmbedShape
    | LinearShape
    | ConvShape
    | ScanShape
    | LinearAndScanShape
    | RoundedScanShape
    | AttentionShape
    | CoarseGramShape
    | str
)


CALIBRATION_SHAPES: tuple[Shape, ...] = "gram", CoarseGramShape(), "factor_rows", "by_column"
