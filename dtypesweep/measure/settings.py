"""What a report says was computed. `compare` refuses two reports that differ in it."""

from typing import TypedDict


class Settings(TypedDict, total=False):
    # The model, identified by content, and how it is stored.
    model: str
    random_weights: bool
    d_model: int
    scale: str
    fit: str
    set: dict[str, str]
    # Its input. `text` is a hash of the token ids.
    seed: int | None
    seq_len: int
    windows: int
    text: str | None
    # The ids that go before each window: usually BOS, or none.
    bos: list[int]
    # `float32`, or the runtime whose rounding of activations is asked for.
    activations: str
    # `text:` and a hash, or `seed:` and the seed of the sample.
    calibration: str
    # What only some commands have.
    calibration_tokens: int
    verify: str
    dtype: str
    by: str
    weights: str
    op: str
    shape: tuple[int, ...]
    heads: int
    groups: int
    iterations: int
    targets: list[str]
