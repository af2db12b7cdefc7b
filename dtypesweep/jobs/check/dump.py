"""A failing check as a folder: case.json, inputs.npz (with the weights) and outputs.npz."""

import hashlib
import json
import zipfile
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from dtypesweep.errors import InputError
from dtypesweep.jobs.check.case import Arrays, Case, Output
from dtypesweep.weights.files import read_json_object

DUMP_FORMAT = 1


def save(
    root: Path, case: Case, inputs: Arrays, outputs: list[Output], report: dict[str, Any]
) -> None:
    """Into a new folder under `root`, so that no earlier dump is lost."""
    stem = f"{case.op}-{hashlib.sha256(case.name.encode()).hexdigest()[:8]}"
    folder, copies = root / stem, 1
    while folder.exists():
        copies += 1
        folder = root / f"{stem}-{copies}"
    results = {f"{o.label}: {k}": getattr(o, k) for o in outputs for k in ("actual", "expected")}
    try:
        folder.mkdir(parents=True)
        for name, arrays in ("inputs", inputs), ("outputs", results):
            np.savez_compressed(folder / f"{name}.npz", allow_pickle=False, **arrays)
        description = {"format": DUMP_FORMAT, "case": asdict(case), "report": report}
        (folder / "case.json").write_text(json.dumps(description, indent=1), encoding="utf-8")
    except OSError as error:
        raise InputError(f"--dump: cannot write {folder}: {error.strerror}") from error


def _load_one(path: Path) -> tuple[Case, Arrays]:
    description = read_json_object(path)
    if description.get("format") != DUMP_FORMAT:
        raise InputError(f"{path} has format {description.get('format')!r}, not {DUMP_FORMAT}")
    try:
        case = Case(**description["case"])
        case.name, case.storage  # noqa: B018  (both raise if a field is wrong)
        with np.load(path.with_name("inputs.npz"), allow_pickle=False) as archive:
            return case, dict(archive)
    except (OSError, EOFError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{path.parent} is a damaged dump: {error}") from error
    except (zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path.parent} holds a damaged inputs.npz: {error}") from error


def load(root: Path) -> list[tuple[Case, Arrays]]:
    """One dumped check, or a folder of them."""
    paths = [*root.glob("case.json"), *sorted(root.glob("*/case.json"))]
    if not paths:
        raise InputError(f"--replay: {root} holds no case.json, nor do its folders")
    return [_load_one(path) for path in paths]
