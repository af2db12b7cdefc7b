"""Tells a rounding of the master from a damaged file, and from another model of its shape."""

from dtypesweep.checkpoints.tokenizer import Tokenizer
from dtypesweep.errors import warn
from dtypesweep.runtimes.likeness import is_near, other_model, unlike_tensors
from dtypesweep.runtimes.llama_cpp.architectures import gguf_architecture
from dtypesweep.runtimes.llama_cpp.layout import queries_and_keys
from dtypesweep.runtimes.llama_cpp.limits import obstacles_to_running
from dtypesweep.runtimes.llama_cpp.metadata import architecture_keys, differences_in_vocabulary
from dtypesweep.runtimes.llama_cpp.model import as_stored
from dtypesweep.runtimes.llama_cpp.reader import GgufModel
from dtypesweep.spec.master import Master


def _require_same_weights(file: GgufModel, master: Master) -> None:
    model = master.architecture
    # Without RoPE, some writers reorder these rows all the same, which changes nothing.
    any_order = {name for name, block in queries_and_keys(model).items() if not block.rotated}
    # llama-quantize rounds Gated DeltaNet's small projections too.
    rounded = {k for k in file.decoded.tensors if file.decoded.spec(k).role in ("matrix", "gate")}
    for name in unlike_tensors(file, as_stored(master), rounded, any_order):
        if name != model.final_norm or not is_near(file, name, master.tensors[name], False):
            raise other_model(file.path, master, f"its {name} has other values")
        warn(
            f"{file.path} scales its logits by embedding_multiplier and not by lm_head_multiplier, "
            "as llama.cpp's converter does with a tied head. It is scored as llama.cpp runs it"
        )


def _warn_of_failures_in_llama_cpp(file: GgufModel, tokenizer: Tokenizer | None) -> None:
    """Earlier releases wrote such files, so they are scored all the same."""
    model, keys = file.decoded.architecture, architecture_keys(file.metadata)
    if obstacle := next(obstacles_to_running(model), None):
        warn(f"{file.path} has {obstacle}, so not every build of llama.cpp computes its row")
    for key in gguf_architecture(model).epsilon_keys:
        if key not in keys:
            warn(f"{file.path} lacks {key}, so not every build of llama.cpp loads it")
    adds_bos = file.metadata.get("tokenizer.ggml.add_bos_token")
    if tokenizer and adds_bos is not None and adds_bos != bool(tokenizer.prefix):
        warn(
            f"{file.path} says add_bos_token = {adds_bos}, unlike {tokenizer.path}, by which it is "
            "scored"
        )


def require_same_model(file: GgufModel, master: Master, tokenizer: Tokenizer | None) -> None:
    _require_same_weights(file, master)
    if tokenizer:
        rows = master.architecture.vocabulary
        differences = differences_in_vocabulary(file.metadata, tokenizer, rows)
        if difference := next(differences, None):
            raise other_model(file.path, master, difference)
    _warn_of_failures_in_llama_cpp(file, tokenizer)
