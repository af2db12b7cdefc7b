"""Where the kernels' source is, and a variant: one of its files, under some definitions."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Self

_PACKAGE = Path(__file__).parents[1]
# A wheel holds the kernels inside the package; a checkout holds them beside it.
KERNEL_FOLDER = next(
    (folder for folder in (_PACKAGE / "_kernels", _PACKAGE.parent / "kernels") if folder.is_dir()),
    _PACKAGE / "_kernels",
)


@dataclass(frozen=True)
class Variant:
    """`file` has no folder and no ending."""

    file: str
    definitions: tuple[tuple[str, int | str], ...] = ()

    @classmethod
    def of(cls, file: str, **definitions: int | str) -> Self:
        return cls(file, tuple(definitions.items()))

    def preamble(self) -> str:
        return "".join(f"#define {name} {value}\n" for name, value in self.definitions)

    def __str__(self) -> str:
        return " ".join([self.file, *(f"{name}={value}" for name, value in self.definitions)])


def _digest(folder: Path, pattern: str) -> str:
    files = sorted(path for path in folder.rglob(pattern) if path.is_file())
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def sources_digest() -> str:
    return _digest(KERNEL_FOLDER, "*")


def python_digest() -> str:
    return _digest(_PACKAGE, "*.py")
