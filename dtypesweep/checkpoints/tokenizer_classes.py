"""What the `tokenizer_class` of a config changes in tokenizer.json, as transformers 5 loads it."""

from dtypesweep.errors import warn
from dtypesweep.files import Json


def _with_prefix_space(stage: Json, adds_space: bool) -> Json:
    if stage["type"] == "Sequence":
        steps = [_with_prefix_space(step, adds_space) for step in stage["pretokenizers"]]
        return stage | {"pretokenizers": steps}
    return stage | {"add_prefix_space": adds_space} if stage["type"] == "ByteLevel" else stage


def stages_of_class(config: Json, definition: Json) -> Json:
    """Gives the stages to replace. A rule for splitting is kept, since the model learnt by it."""
    name = str(config.get("tokenizer_class")).removesuffix("Fast")
    adds_space = config.get("add_prefix_space")
    if config.get("split_special_tokens"):
        warn("the tokenizer's split_special_tokens is ignored, as it is in llama.cpp")
    if name == "LlamaTokenizer" and definition["model"].get("byte_fallback"):
        scheme = "never" if adds_space is False else "always" if config.get("legacy") else "first"
        spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
        return {"normalizer": None, "pre_tokenizer": spaces}
    if name not in ("GPT2Tokenizer", "GPTNeoXTokenizer") or not definition.get("pre_tokenizer"):
        return {}
    splitter = _with_prefix_space(definition["pre_tokenizer"], bool(adds_space))
    stages: Json = {"pre_tokenizer": splitter}
    return stages | ({"post_processor": None} if name == "GPTNeoXTokenizer" else {})
