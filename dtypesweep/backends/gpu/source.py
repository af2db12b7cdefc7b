"""Kernel source: a file of kernels/, its headers written in, under the definitions of a variant."""

import functools
import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

from dtypesweep.backends.gpu.driver import Target

_PACKAGE = Path(__file__).parents[2]
# A wheel holds the kernels inside the package; a checkout holds them beside it.
KERNEL_FOLDER = next(
    (folder for folder in (_PACKAGE / "_kernels", _PACKAGE.parent / "kernels") if folder.is_dir()),
    _PACKAGE / "_kernels",
)


@dataclass(frozen=True)
class Program:
    """`file` is the name of a .hip file anywhere under kernels/, less its ending."""

    file: str
    definitions: tuple[tuple[str, int | str], ...] = ()

    @classmethod
    def of(cls, file: str, **definitions: int | str) -> "Program":
        return cls(file, tuple(definitions.items()))

    def __str__(self) -> str:
        return " ".join([self.file, *(f"{name}={value}" for name, value in self.definitions)])

    def source(self, target: Target) -> str:
        definitions = (("WAVE", target.wave), *self.definitions)
        lines = [f"#define {name} {value}\n" for name, value in definitions]
        (path,) = KERNEL_FOLDER.rglob(f"{self.file}.hip")
        return "".join(lines) + _expanded(path.relative_to(KERNEL_FOLDER).as_posix(), target.vendor)


def sources_digest() -> str:
    files = sorted(path for path in KERNEL_FOLDER.rglob("*") if path.is_file())
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


@functools.cache
def _expanded(name: str, vendor: str) -> str:
    """Paths start at kernels/, and VENDOR within one stands for the target's vendor."""

    def include(match: re.Match[str]) -> str:
        line = match.string.count("\n", 0, match.end()) + 2
        return f'{_expanded(match[1].replace("VENDOR", vendor), vendor)}#line {line} "{name}"'

    text = (KERNEL_FOLDER / name).read_text(encoding="utf-8")
    return f'#line 1 "{name}"\n' + re.sub(r'^#include "(.+)"$', include, text, flags=re.M)
