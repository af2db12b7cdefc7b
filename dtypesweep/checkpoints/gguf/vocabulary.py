"""A tokenizer.json as llama.cpp's vocabulary: byte-level BPE, or BPE in SentencePiece's style."""

import json
import logging
import re
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import gguf
from gguf import TokenType

from dtypesweep.errors import InputError
from dtypesweep.files import Json, decoded, read_bytes, read_json_object

# Files beside a tokenizer that name its special tokens and hold its chat template.
COMPANIONS = "tokenizer_config.json", "config.json", "chat_template.jinja", "chat_template.json"

_SPACE = "▁"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_BEFORE, _UPPER, _LOWER = (
    r"[^\r\n\p{L}\p{N}]?",
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
)


def _words_and_digits(digits: str) -> str:
    return rf"{_CONTRACTION}|{_BEFORE}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(ending: str, digits: str) -> str:
    words = f"{_BEFORE}{_UPPER}*{_LOWER}+{ending}|{_BEFORE}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


# The steps by which text is split before merging, to llama.cpp's name for that rule.
_SPLITTING_RULES = {
    ("gpt-2",): "gpt-2",
    ("each digit", "gpt-2"): "starcoder",
    ("punctuation", "gpt-2", "numbers", "[0-9][0-9][0-9]"): "falcon",
    ("punctuation", "gpt-2", "[0-9][0-9][0-9]"): "falcon",
    (_words_and_digits(r"\p{N}{1,3}"),): "dbrx",
    (_words_and_digits(r"\p{N}"),): "qwen2",
    (_cased_words(f"{_CONTRACTION}?", r"\p{N}{1,3}"),): "gpt-4o",
    (_cased_words("", r"\p{N}"),): "tekken",
}


@dataclass(frozen=True)
class Vocabulary:
    model: str
    tokens: list[str]
    types: list[TokenType]
    special: gguf.SpecialVocab
    # Byte-level BPE has these two.
    splitting_rule: str
    merges: list[str]
    # SentencePiece's style has these.
    scores: list[float]
    adds_space: bool

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        writer.add_tokenizer_model(self.model)
        writer.add_tokenizer_pre(self.splitting_rule)
        writer.add_token_list(self.tokens)
        writer.add_token_types(self.types)
        writer.add_token_merges(self.merges)
        writer.add_token_scores(self.scores)
        if self.scores:
            writer.add_add_space_prefix(self.adds_space)
        self.special.add_to_gguf(writer, quiet=True)


def _steps(stage: Json | None) -> list[Json]:
    """Flattens a normalizer or a pre-tokenizer."""
    if stage and stage["type"] == "Sequence":
        inner = stage.get("normalizers") or stage.get("pretokenizers") or []
        return [step for each in inner for step in _steps(each)]
    return [stage] if stage else []


def _splitting_step(step: Json) -> str | None:
    match step:
        case {"type": "ByteLevel"}:
            return "gpt-2" if step.get("use_regex", True) else None
        case {"type": "Digits"}:
            return "each digit" if step.get("individual_digits") else "numbers"
        case {"type": "Punctuation", "behavior": "Contiguous"}:
            return "punctuation"
        case {"type": "Split", "pattern": {"Regex": str(pattern)}}:
            return pattern
    return str(step["type"])


def _splitting_rule(definition: Json, path: Path, warn: Callable[[str], None]) -> str:
    splitters = _steps(definition.get("pre_tokenizer"))
    steps = tuple(filter(None, map(_splitting_step, splitters)))
    if (rule := _SPLITTING_RULES.get(steps)) is None:
        raise InputError(
            f"{path}: llama.cpp has no rule like its pre_tokenizer, {str(steps)[:300]}"
        )
    if any(step.get("add_prefix_space") for step in splitters):
        warn(f"{path} puts a space before a text (add_prefix_space), and llama.cpp will not")
    return "llama-bpe" if rule == "dbrx" and definition["model"].get("ignore_merges") else rule


def _check_normalizers(normalizers: list[Json], path: Path, warn: Callable[[str], None]) -> None:
    for step in normalizers:
        if step["type"] == "NFC":
            warn(f"{path} composes accents (NFC) and llama.cpp does not, so give it composed text")
        elif _SPACE not in (step.get("prepend"), step.get("content")):
            raise InputError(f"{path}: llama.cpp has no place for its normalizer, {step['type']}")


def _tokens(definition: Json, size: int, path: Path) -> tuple[list[str], list[TokenType]]:
    model, added = definition["model"], definition.get("added_tokens") or []
    known = {number: (token, TokenType.NORMAL) for token, number in model["vocab"].items()}
    if model.get("byte_fallback"):
        is_byte = re.compile("<0x[0-9A-F]{2}>").fullmatch
        known |= {n: (token, TokenType.BYTE) for n, (token, _) in known.items() if is_byte(token)}
    for entry in added:
        if known.get(entry["id"], ("", None))[1] != TokenType.BYTE:
            kind = TokenType.CONTROL if entry.get("special") else TokenType.USER_DEFINED
            known[entry["id"]] = entry["content"], kind
    if (unknown := model["vocab"].get(model.get("unk_token"))) is not None and model.get(
        "byte_fallback"
    ):
        known[unknown] = model["unk_token"], TokenType.UNKNOWN
    if max(known) >= size:
        raise InputError(f"{path} has token id {max(known)}, past the model's vocabulary of {size}")
    entries = [known.get(number, (f"[PAD{number}]", TokenType.UNUSED)) for number in range(size)]
    return [token for token, _ in entries], [kind for _, kind in entries]


def _special_tokens(
    definition: Json, companions: Mapping[str, Path], size: int
) -> gguf.SpecialVocab:
    """The library reads a folder of plain UTF-8 files with the usual names, so it is given one."""
    logging.getLogger("gguf").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tokenizer.json").write_text(json.dumps(definition), encoding="utf-8")
        for name, path in companions.items():
            is_json = name.endswith(".json")
            text = (
                json.dumps(read_json_object(path))
                if is_json
                else decoded(read_bytes(path, 1 << 24), path)
            )
            Path(folder, name).write_text(text, encoding="utf-8")
        special = gguf.SpecialVocab(folder, n_vocab=size)
    # Left unsaid, these would be llama.cpp's defaults, which belong to other models.
    added = {entry["content"]: entry["id"] for entry in definition.get("added_tokens") or []}
    for role, usual in (
        ("bos", "<s>"),
        ("eos", "</s>"),
        ("bos", "<|endoftext|>"),
        ("eos", "<|endoftext|>"),
    ):
        if usual in added:
            special.special_token_ids.setdefault(role, added[usual])
    special.add_special_token.setdefault("bos", False)
    return special


def _convert(
    definition: Json,
    path: Path,
    companions: Mapping[str, Path],
    size: int,
    warn: Callable[[str], None],
) -> Vocabulary:
    model = definition["model"]
    normalizers, splitters = (
        _steps(definition.get(key)) for key in ("normalizer", "pre_tokenizer")
    )
    byte_level = any(step["type"] == "ByteLevel" for step in splitters)
    spaced = any(
        _SPACE in (step.get("content"), step.get("replacement")) for step in normalizers + splitters
    )
    if model.get("type", "BPE") != "BPE" or not (byte_level or spaced):
        raise InputError(
            f"{path} is a {model.get('type')} tokenizer of another kind: only byte-level BPE and "
            "SentencePiece-style BPE can be written"
        )
    _check_normalizers(normalizers, path, warn)
    tokens, types = _tokens(definition, size, path)
    special = _special_tokens(definition, companions, size)
    pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    if byte_level:
        rule = _splitting_rule(definition, path, warn)
        return Vocabulary("gpt2", tokens, types, special, rule, [*map(" ".join, pairs)], [], False)
    if other := next((step["type"] for step in splitters if step["type"] != "Metaspace"), None):
        raise InputError(f"{path}: llama.cpp has no rule like its pre_tokenizer, {other}")
    if TokenType.BYTE not in types:
        warn(f"{path} has no byte_fallback, so llama.cpp will stop at a character that it lacks")
    # llama.cpp joins the pair whose token scores highest, so a score is minus a merge's rank.
    ranks = {"".join(pair): rank for rank, pair in reversed([*enumerate(pairs)])}
    scores = [-float(ranks.get(token, len(pairs))) for token in tokens]
    adds_space = any(step["type"] == "Prepend" for step in normalizers) or any(
        step.get("prepend_scheme") != "never" and step.get("add_prefix_space", True)
        for step in splitters
    )
    return Vocabulary("llama", tokens, types, special, "default", [], scores, adds_space)


def read_vocabulary(
    path: Path, companions: Mapping[str, Path], size: int, warn: Callable[[str], None]
) -> Vocabulary:
    """Pads the tokens to `size`, the embedding's rows."""
    definition = read_json_object(path)
    try:
        return _convert(definition, path, companions, size, warn)
    except InputError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise InputError(f"{path}, or a config beside it, is damaged: {error!r}") from error
