"""python -m retarget KERNEL OUTPUT < bitcode. The runtime runs this in its build folder."""

from __future__ import annotations

import hashlib
import os
import re
import subprocess
import sys
from pathlib import Path

from .rewrite import UnsupportedError, rewrite_for_host

BUILD = Path.cwd()


def run_tool(name: str, arguments: list[str], data: bytes) -> bytes:
    command = [str((BUILD / "llvm").resolve() / name), *arguments]
    result = subprocess.run(command, input=data, capture_output=True, check=False)
    if result.returncode:
        raise UnsupportedError(f"{name} failed: {result.stderr.decode(errors='replace')}")
    return result.stdout


def optimise_for_gpu(bitcode: bytes, kernel: str) -> str:
    """Runs the -O3 pipeline for the GPU target, as hipRTC does, on this kernel alone."""
    passes = "-passes=internalize,globaldce,default<O3>,loop-simplify"
    arguments = ["-S", passes, f"-internalize-public-api-list={kernel}"]
    return run_tool("opt", arguments, bitcode).decode()


def known_intrinsics() -> set[str]:
    sources = "".join(path.read_text() for path in (BUILD / "device").glob("*.[ch]"))
    return set(re.findall(r"\b(amdgcn_\w+)\(", sources))


def compile_for_host(module: str) -> Path:
    """Keyed by the IR itself, so a kernel shared by programs or targets is built once."""
    library = BUILD / "kernels" / f"{hashlib.sha256(module.encode()).hexdigest()[:32]}.so"
    if not library.exists():
        partial = library.with_suffix(f".{os.getpid()}")
        code = ["-w", "-O1", "-march=x86-64-v3", "-ffp-contract=off", "-fPIC"]
        shims = ["-Xclang", "-mlink-builtin-bitcode", "-Xclang", "intrinsics.bc"]
        link = ["-shared", "-Wl,-z,defs", str(BUILD / "libhipsim.so"), "-lm", "-o", str(partial)]
        run_tool("clang", [*code, *shims, "-x", "ir", "-", "-x", "none", *link], module.encode())
        partial.replace(library)
    return library


def main(kernel: str, output: str) -> None:
    try:
        gpu_module = optimise_for_gpu(sys.stdin.buffer.read(), kernel)
        library = compile_for_host(rewrite_for_host(gpu_module, kernel, known_intrinsics()))
    except UnsupportedError as error:
        sys.exit(str(error))
    link = Path(f"{output}.{os.getpid()}")
    link.symlink_to(library.name)
    link.replace(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
