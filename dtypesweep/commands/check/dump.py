"""A failing check as a folder: case.json, inputs.npz (with the weights) and outputs.npz."""

import hashlib
import json
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np

from dtypesweep.errors import InputError
from dtypesweep.files import read_json_object
from dtypesweep.verify.case import Arrays, Case
from dtypesweep.verify.outputs import Output

DUMP_FORMAT = 1


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"--dump: cannot write {folder}: {error.strerror}") from error


def _new_folder(root: Path, stem: str) -> Path:
    """Making a folder claims its name, since several devices may dump one check at once."""
    folder, copies = root / stem, 1
    with _writing(root):
        root.mkdir(parents=True, exist_ok=True)
        while True:
            with suppress(FileExistsError):
                folder.mkdir()
                return folder
            copies += 1
            folder = root / f"{stem}-{copies}"


class Dump:
    """Written before its check runs, as a GPU fault can kill the process. Removed unless kept."""

    def __init__(self, root: Path, case: Case, inputs: Arrays, report: dict[str, object]) -> None:
        stem = f"{case.op}-{hashlib.sha256(case.name.encode()).hexdigest()[:8]}"
        self._folder = _new_folder(root, stem)
        self._case, self._report, self._kept = case, report, False
        self._write("inputs", inputs, "the process ended during this check")

    def _write(self, name: str, arrays: Arrays, message: str | None) -> None:
        report = self._report | {"message": message}
        text = json.dumps({"format": DUMP_FORMAT, "case": asdict(self._case), "report": report})
        with _writing(self._folder):
            np.savez(self._folder / f"{name}.npz", allow_pickle=False, **arrays)
            (self._folder / "case.json").write_text(text, encoding="utf-8")

    def keep(self, outputs: list[Output], message: str | None) -> None:
        self._kept = True
        named = {f"{o.label}: {k}": getattr(o, k) for o in outputs for k in ("actual", "expected")}
        self._write("outputs", named, message)

    def close(self) -> None:
        if not self._kept:
            shutil.rmtree(self._folder, ignore_errors=True)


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


def _descriptions(root: Path) -> list[Path]:
    root = root.parent if root.is_file() else root
    return [*root.glob("case.json"), *sorted(root.glob("*/case.json"))]


def files_of(root: Path) -> list[Path]:
    names = "case.json", "inputs.npz", "outputs.npz"
    return [path.with_name(name) for path in _descriptions(root) for name in names]


def load(root: Path) -> list[tuple[Case, Arrays]]:
    """Loads one dumped check, or a folder of them."""
    if not root.exists():
        raise InputError(f"--replay: {root} does not exist")
    if not (paths := _descriptions(root)):
        raise InputError(f"--replay: {root} holds no case.json, nor do its folders")
    return [_load_one(path) for path in paths]
