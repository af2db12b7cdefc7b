"""The programs that we write files for, a folder each. Nothing heavy is imported until needed."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dtypesweep.runtimes.base import Runtime

LLAMA_CPP = "llama.cpp"
# A runtime's name, to its folder, whose runtime.py defines `RUNTIME`.
RUNTIMES = {LLAMA_CPP: "llama_cpp"}
# What `--activations` takes: no rounding, or a runtime's.
FLOAT32 = "float32"
ACTIVATIONS = FLOAT32, *RUNTIMES


def find_runtime(name: str) -> "Runtime":
    runtime: Runtime = importlib.import_module(f"{__name__}.{RUNTIMES[name]}.runtime").RUNTIME
    return runtime
