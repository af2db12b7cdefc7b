"""Kernel source: a file of kernels/, its headers written in, under the definitions of a variant."""

import functools
import re

from dtypesweep.backends.gpu.driver import Target
from dtypesweep.backends.source import KERNEL_FOLDER, Variant


class Program(Variant):
    """A variant of a .hip file anywhere under kernels/."""

    def source(self, target: Target) -> str:
        (path,) = KERNEL_FOLDER.rglob(f"{self.file}.hip")
        body = _expanded(path.relative_to(KERNEL_FOLDER).as_posix(), target.vendor)
        return f"#define WAVE {target.wave}\n{self.preamble()}{body}"


@functools.cache
def _expanded(name: str, vendor: str) -> str:
    """Paths start at kernels/, and VENDOR within one stands for the target's vendor."""

    def include(match: re.Match[str]) -> str:
        line = match.string.count("\n", 0, match.end()) + 2
        return f'{_expanded(match[1].replace("VENDOR", vendor), vendor)}#line {line} "{name}"'

    text = (KERNEL_FOLDER / name).read_text(encoding="utf-8")
    return f'#line 1 "{name}"\n' + re.sub(r'^#include "(.+)"$', include, text, flags=re.M)
