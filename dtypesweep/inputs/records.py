"""Texts and chats in JSON or JSON Lines, as data sets hold them."""

import json
import re
from dataclasses import dataclass

from dtypesweep.errors import InputError, warn
from dtypesweep.files import Json

_JSON_ENDINGS = ".json", ".jsonl", ".ndjson"
_STRING = r'"(\\.|[^"\\\n])*"\s*'
# An object's first key, or the first of a list of strings. Prose starts with neither.
_JSON_START = re.compile(rf"\s*((\[\s*)*\{{\s*{_STRING}:|\[\s*{_STRING}(,|\]\s*$))")
_NOT_SPACE = re.compile(r"\S")
_CHAT_FIELDS = "messages", "conversations", "conversation"
_SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
}


@dataclass(frozen=True, kw_only=True)
class Chat:
    # The file and the line or record, for messages.
    place: str
    messages: list[Json]
    tools: list[Json] | None = None


def _message(turn: object) -> Json | None:
    match turn:
        case {"role": str(role), **others} if "content" in others or "tool_calls" in others:
            return {"role": role} | {str(key): value for key, value in others.items()}
        case {"from": str(speaker), "value": str(content)}:
            return {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": content}
    return None


def _messages(turns: object) -> list[Json] | None:
    messages = [*map(_message, turns)] if isinstance(turns, list) else []
    return [*filter(None, messages)] if messages and all(messages) else None


def _chat(record: Json, place: str) -> Chat | None:
    """ShareGPT keeps the system's prompt beside the turns, and the tools as a string of JSON."""
    if not (messages := next(filter(None, (_messages(record.get(k)) for k in _CHAT_FIELDS)), None)):
        return None
    if (system := record.get("system")) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    tools = record.get("tools")
    if tools and isinstance(tools, str):
        tools = next(iter(_values(tools, f"{place}, in `tools`").values()), None)
    return Chat(place=place, messages=messages, tools=tools if isinstance(tools, list) else None)


def _passage(record: object, place: str) -> str | Chat | None:
    match record:
        case str():
            return record
        case {"text": str(text)} if text:
            return text
        case dict():
            return _chat(record, place) or ("" if record.get("text") == "" else None)
    return _chat({"messages": record}, place)


def _values(content: str, name: str) -> dict[str, object]:
    """Gives each JSON value of a stream of them, by the line on which it starts."""
    values, decoder, end, line = {}, json.JSONDecoder(), 0, 1
    while start := _NOT_SPACE.search(content, end):
        line += content.count("\n", end, start.start())
        try:
            value, end = decoder.raw_decode(content, start.start())
        except (ValueError, RecursionError) as error:
            raise InputError(f"{name}, line {line}, is not usable JSON: {error}") from error
        if f"line {line}" in values:
            raise InputError(f"{name}, line {line}, is not usable JSON: it holds two values")
        values[f"line {line}"] = value
        line += content.count("\n", start.start(), end)
    return values


def _records(content: str, name: str) -> dict[str, object]:
    """A file that is one list holds records, unless the list is one chat."""
    match [*(values := _values(content, name)).values()]:
        case [list(records)] if not _messages(records):
            return {f"record {number}": record for number, record in enumerate(records, 1)}
    return values


def passages_of(content: str, name: str) -> list[str | Chat]:
    """A file that is JSON, by its name or its content, gives its records' texts and chats."""
    if not (name.lower().endswith(_JSON_ENDINGS) or _JSON_START.match(content)):
        return [content]
    records = _records(content, name)
    found = {place: _passage(record, f"{name}, {place}") for place, record in records.items()}
    without = [place for place, passage in found.items() if passage is None]
    if without and len(without) == len(found):
        raise InputError(
            f"{name} is JSON, and no record has a `text` field, or a chat under `messages` or "
            '`conversations`, as in {"text": "…"} or {"messages": [{"role": …, "content": …}]}'
        )
    if without:
        warn(
            f"{name}: {len(without)} record(s) have no `text` field and no chat, from {without[0]} "
            "on"
        )
    return [passage for passage in found.values() if passage]
