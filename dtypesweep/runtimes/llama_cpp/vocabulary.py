"""A tokenizer as llama.cpp's vocabulary: byte-level BPE, or BPE in SentencePiece's style."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import gguf
from gguf import TokenType

from dtypesweep.checkpoints.tokenizer import Tokenizer
from dtypesweep.errors import InputError, warn
from dtypesweep.files import Json
from dtypesweep.runtimes.llama_cpp.splitting import merges_of, splitting_rule, steps_of

_SPACE = "▁"
_IS_BYTE = re.compile("<0x[0-9A-F]{2}>").fullmatch
# The byte 0xFF, which no UTF-8 text holds, in each of the two styles.
_IMPOSSIBLE_BYTES = "<0xFF>", "ÿ"
_END_KEYS = "eos_token_id", "eot_token_id", "eom_token_id"
# llama.cpp ends generation at a token of one of these names, with no key.
_KNOWN_ENDS = {
    "<|eot_id|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<|endoftext|>",
    "<|eom_id|>",
    "<|end_of_text|>",
}
_OTHER_ROLES = {"unk_token": "unknown_token_id", "pad_token": "padding_token_id"}
_SAMPLING_KEYS = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}


@dataclass(frozen=True, kw_only=True)
class Vocabulary:
    tokenizer: Tokenizer
    model: str
    tokens: list[str]
    types: list[TokenType]
    # By their keys after `tokenizer.ggml.`.
    special_ids: dict[str, int]
    flags: dict[str, bool]
    # Byte-level BPE has a rule and merges, and SentencePiece's style has scores.
    splitting_rule: str = "default"
    merges: list[str] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        writer.add_tokenizer_model(self.model)
        writer.add_tokenizer_pre(self.splitting_rule)
        writer.add_token_list(self.tokens)
        writer.add_token_types(self.types)
        writer.add_token_merges(self.merges)
        writer.add_token_scores(self.scores)
        for key, number in self.special_ids.items():
            writer.add_uint32(f"tokenizer.ggml.{key}", number)
        for key, flag in self.flags.items():
            writer.add_bool(f"tokenizer.ggml.{key}", flag)
        for key, value in self.tokenizer.sampling.items():
            add: Callable[..., None] = writer.add_int32 if key == "top_k" else writer.add_float32
            name = f"general.sampling.{_SAMPLING_KEYS.get(key, key)}"
            add(name, int(value) if key == "top_k" else value)
        self._add_chat_templates(writer)

    def _add_chat_templates(self, writer: gguf.GGUFWriter) -> None:
        """The package's own method lists the names in an order that changes from run to run."""
        named = self.tokenizer.chat_templates
        templates = {re.sub(r"[^A-Za-z0-9]", "_", name): named[name] for name in named}
        if usual := templates.pop("default", None):
            writer.add_chat_template(usual)
        for name, template in templates.items():
            writer.add_string(f"tokenizer.chat_template.{name}", template)
        writer.add_array("tokenizer.chat_templates", sorted(templates))


def _token_types(tokenizer: Tokenizer) -> dict[int, TokenType]:
    model = tokenizer.definition["model"]
    types = dict.fromkeys(tokenizer.tokens, TokenType.NORMAL)
    for entry in tokenizer.definition["added_tokens"]:
        types[entry["id"]] = TokenType.CONTROL if entry.get("special") else TokenType.USER_DEFINED
    if model.get("byte_fallback"):
        types |= {n: TokenType.BYTE for token, n in tokenizer.ids.items() if _IS_BYTE(token)}
        if (unknown := tokenizer.ids.get(model.get("unk_token"))) is not None:
            types[unknown] = TokenType.UNKNOWN
    return types


def _end_ids(tokenizer: Tokenizer, types: list[TokenType]) -> dict[str, int]:
    """Left unsaid, the end would be another model's: in GPT-2's order of tokens, a comma."""
    if not tokenizer.ends:
        unused = [number for number, kind in enumerate(types) if kind == TokenType.UNUSED]
        unwritten = [*unused, *(tokenizer.ids[k] for k in _IMPOSSIBLE_BYTES if k in tokenizer.ids)]
        if not unwritten:
            raise InputError(
                f"{tokenizer.path} has no end token, and llama.cpp needs one: add eos_token_id to "
                "the model's config"
            )
        warn(
            f"{tokenizer.path} and the model's config name no end token, so generation will not "
            "stop by itself"
        )
        return {_END_KEYS[0]: unwritten[0]}
    first, *others = tokenizer.ends
    ends = [first, *sorted(others, key=lambda number: tokenizer.tokens.get(number) in _KNOWN_ENDS)]
    keyless = ends[len(_END_KEYS) :]
    if unmarked := [n for n in keyless if tokenizer.tokens.get(n) not in _KNOWN_ENDS]:
        warn(
            f"GGUF has keys for {len(_END_KEYS)} end tokens, so llama.cpp will not stop at the ids "
            f"{unmarked}"
        )
    return dict(zip(_END_KEYS, ends, strict=False))


def _special_ids(tokenizer: Tokenizer, types: list[TokenType]) -> dict[str, int]:
    ends = _end_ids(tokenizer, types)
    named = {key: tokenizer.named_tokens.get(role, "") for role, key in _OTHER_ROLES.items()}
    ids = {key: tokenizer.ids.get(token, len(types)) for key, token in named.items()}
    others = {key: number for key, number in ids.items() if number < len(types)}
    start = ends[_END_KEYS[0]] if tokenizer.bos is None else tokenizer.bos
    return {"bos_token_id": start} | ends | others


def _require_expressible(tokenizer: Tokenizer, size: int) -> None:
    path, definition = tokenizer.path, tokenizer.definition
    for token in (token for token, number in tokenizer.ids.items() if number >= size):
        fact = f"the tokenizer's {token[:60]!r} has id {tokenizer.ids[token]}"
        complaint = f"{fact}, past the model's vocabulary of {size}"
        # Trainers add a token for padding, which no text holds, and leave the embedding as it is.
        roles = [role for role, named in tokenizer.named_tokens.items() if named == token]
        if roles != ["pad_token"]:
            raise InputError(f"{complaint}: remove it, or resize the model's embedding")
        warn(f"{complaint}, and is left out")
    for key in "end_of_word_suffix", "continuing_subword_prefix":
        if definition["model"].get(key):
            raise InputError(f"{path}: llama.cpp has no place for its {key}")
    if len(tokenizer.prefix) > 1:
        raise InputError(
            f"{path} puts {len(tokenizer.prefix)} tokens before a text, and llama.cpp can put only "
            "one"
        )
    for step in steps_of(definition.get("normalizer")):
        if step["type"] == "NFC":
            warn(f"{path} composes accents (NFC) and llama.cpp does not, so give it composed text")
        elif _SPACE not in (step.get("prepend"), step.get("content")):
            raise InputError(f"{path}: llama.cpp has no place for its normalizer, {step['type']}")
    is_spaced = any(step["type"] == "Prepend" for step in steps_of(definition.get("normalizer")))
    flags = ["lstrip", "rstrip", "single_word"] + ["normalized"] * is_spaced
    for entry in definition["added_tokens"]:
        if flag := next(filter(entry.get, flags), None):
            warn(
                f"{path} has added tokens with {flag}, which llama.cpp ignores, so text beside "
                "them may get other tokens"
            )


def _adds_space(tokenizer: Tokenizer, normalizers: list[Json], splitters: list[Json]) -> bool:
    """llama.cpp puts a space before a text and after every special token, or before neither."""
    if other := next((step["type"] for step in splitters if step["type"] != "Metaspace"), None):
        raise InputError(f"{tokenizer.path}: llama.cpp has no rule like its pre_tokenizer, {other}")
    spacing = (step for step in splitters if step.get("add_prefix_space", True))
    schemes = {step.get("prepend_scheme", "always") for step in spacing}
    if "always" in schemes or any(step["type"] == "Prepend" for step in normalizers):
        return True
    if "first" not in schemes:
        return False
    # A chat has a special token in every turn, and a plain text has only one start.
    is_for_chats = bool(tokenizer.chat_templates)
    loss = "adds one after every special token too"
    if is_for_chats:
        loss = "leaves it out before a plain text"
    warn(
        f"{tokenizer.path} puts a space before a text but not after a special token "
        "(prepend_scheme "
        f"first). llama.cpp does both or neither, so with this file it {loss}"
    )
    return not is_for_chats


def vocabulary_of(tokenizer: Tokenizer, size: int) -> Vocabulary:
    """Pads the tokens to `size`, the embedding's rows."""
    path, definition = tokenizer.path, tokenizer.definition
    normalizers = steps_of(definition.get("normalizer"))
    splitters = steps_of(definition.get("pre_tokenizer"))
    byte_level = any(step["type"] == "ByteLevel" for step in splitters)
    steps = normalizers + splitters
    spaced = any(_SPACE in (step.get("content"), step.get("replacement")) for step in steps)
    kind = definition["model"].get("type", "BPE")
    if kind != "BPE" or "merges" not in definition["model"] or not (byte_level or spaced):
        raise InputError(
            f"{path} is a {kind} tokenizer of another kind: only byte-level BPE and "
            "SentencePiece-style BPE can be written"
        )
    _require_expressible(tokenizer, size)
    known_types, pairs = _token_types(tokenizer), merges_of(tokenizer)
    tokens = [tokenizer.tokens.get(number, f"[PAD{number}]") for number in range(size)]
    types = [known_types.get(number, TokenType.UNUSED) for number in range(size)]
    # An end token after the prompt is for training. llama.cpp's programs abort on it.
    flags = {"add_bos_token": bool(tokenizer.prefix), "add_eos_token": False}
    flags["clean_spaces"] = tokenizer.cleans_spaces
    shared = Vocabulary(
        tokenizer=tokenizer,
        model="gpt2",
        tokens=tokens,
        types=types,
        special_ids=_special_ids(tokenizer, types),
        flags=flags,
    )
    if byte_level:
        merges = [*map(" ".join, pairs)]
        return replace(shared, splitting_rule=splitting_rule(tokenizer), merges=merges)
    if TokenType.BYTE not in types:
        warn(f"{path} has no byte_fallback, so llama.cpp will stop at a character that it lacks")
    # llama.cpp joins the pair whose token scores highest, so a score is minus a merge's rank.
    ranks = {"".join(pair): rank for rank, pair in reversed([*enumerate(pairs)])}
    scores = [-float(ranks.get(token, len(pairs))) for token in tokens]
    flags["add_space_prefix"] = _adds_space(tokenizer, normalizers, splitters)
    return replace(shared, model="llama", scores=scores, flags=flags)
