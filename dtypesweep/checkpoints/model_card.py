"""What a checkpoint says of itself: its name, and the YAML at the top of its README.md."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from dtypesweep.checkpoints.checkpoint import Checkpoint
from dtypesweep.checkpoints.repository import Hub, gist
from dtypesweep.errors import InputError, warn
from dtypesweep.files import decoded, read_bytes, read_json_object
from dtypesweep.spec.master import Master

_LARGEST_CARD_BYTES = 16 << 20
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?\n)---[ \t]*$", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True, kw_only=True)
class ModelCard:
    # The last part of its path or hub id.
    name: str
    hub_id: str | None = None
    # What its config says that it was loaded from.
    origin: str | None = None
    # Every value is text, whatever it looks like: the language `no` is not False.
    facts: dict[str, str | list[str]] = field(default_factory=dict)
    files: tuple[Path, ...] = ()


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()


def _facts(path: Path) -> dict[str, str | list[str]]:
    text = decoded(read_bytes(path, _LARGEST_CARD_BYTES), path) if path.stat().st_size else ""
    block = _FRONT_MATTER.match(text)
    parsed = block and yaml.load(block[1].replace("\t", "  "), yaml.BaseLoader)
    facts: dict[str, str | list[str]] = {}
    for key, value in parsed.items() if isinstance(parsed, dict) else ():
        if isinstance(value, list):
            facts[key] = [_encodable(item) for item in value if item and isinstance(item, str)]
        elif isinstance(value, str) and value not in ("null", "~"):
            facts[key] = _encodable(value)
    return {key: value for key, value in facts.items() if value}


def read_card(master: Master) -> ModelCard:
    """A card that cannot be read costs only its facts, since it does not change the model."""
    if not isinstance(master, Checkpoint):
        return ModelCard(name=master.source)
    hub_id = master.source if isinstance(master.repository, Hub) else None
    name = Path(hub_id).name if hub_id else master.config_path.absolute().parent.resolve().name
    origin, facts, path = read_json_object(master.config_path).get("_name_or_path"), {}, None
    try:
        if path := master.repository.companion("README.md", is_rare=True):
            facts = _facts(path)
    except (InputError, yaml.YAMLError, RecursionError) as error:
        warn(
            f"the model card of {master.source} cannot be read ({gist(error)}), so its licence "
            "and tags are left out"
        )
    origin = _encodable(origin) if isinstance(origin, str) else None
    return ModelCard(
        name=_encodable(name) or "model",
        hub_id=hub_id,
        origin=origin,
        facts=facts,
        files=(path,) if path else (),
    )
