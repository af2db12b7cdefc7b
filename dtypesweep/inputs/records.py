"""Texts and chats in JSON or JSON Lines, as data sets hold them."""

import json
from dataclasses import dataclass

from dtypesweep.errors import InputError, warn
from dtypesweep.files import Json

_JSON_LINES = ".jsonl", ".ndjson"
_CHAT_FIELDS = "messages", "conversations", "conversation"
_SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
}


@dataclass(frozen=True, kw_only=True)
class Chat:
    # The file and the line or record, for messages.
    place: str
    messages: list[Json]
    tools: list[Json] | None = None


def _message(turn: object) -> Json | None:
    match turn:
        case {"role": str(role), **others}:
            return {"role": role} | {str(key): value for key, value in others.items()}
        case {"from": str(speaker), "value": str(content)}:
            return {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": content}
    return None


def _chat(turns: object, place: str, tools: object = None) -> Chat | None:
    if not isinstance(turns, list) or not turns:
        return None
    messages = [message for turn in turns if (message := _message(turn))]
    if len(messages) < len(turns):
        return None
    return Chat(place=place, messages=messages, tools=tools if isinstance(tools, list) else None)


def _passage(record: object, place: str) -> str | Chat | None:
    match record:
        case str(text) | {"text": str(text)}:
            return text
        case dict():
            chats = (_chat(record.get(key), place, record.get("tools")) for key in _CHAT_FIELDS)
            return next(filter(None, chats), None)
    return _chat(record, place)


def _parsed(text: str, place: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place} is not usable JSON: {error}") from error


def _structure(text: str) -> list[object] | Json | None:
    """Gives None for prose, even if it is a number or starts with a bracket."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, list | dict) else None


def _records(content: str, name: str) -> dict[str, object] | None:
    """Gives each record by its place, or None if the content is not JSON."""
    if (whole := _structure(content)) is not None:
        is_one = isinstance(whole, dict) or _chat(whole, name)
        return {f"record {n}": each for n, each in enumerate([whole] if is_one else whole, 1)}
    # Not splitlines, which also breaks at characters that JSON may hold within a string.
    lines = {f"line {n}": line for n, line in enumerate(content.split("\n"), 1) if line.strip()}
    first = _structure(next(iter(lines.values()), ""))
    if name.lower().endswith(_JSON_LINES) or isinstance(first, dict) or _chat(first, name):
        return {place: _parsed(line, f"{name}, {place},") for place, line in lines.items()}
    return {"record 1": _parsed(content, name)} if name.lower().endswith(".json") else None


def passages_of(content: str, name: str) -> list[str | Chat]:
    """A file that is JSON, by its name or its content, gives its records' texts and chats."""
    if (records := _records(content, name)) is None:
        return [content]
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
