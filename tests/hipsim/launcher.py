"""Builds the stand-in libraries on demand and makes the environment in which they are used."""

from __future__ import annotations

import fcntl
import hashlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

HIPRTC_ARCHES = ("gfx906", "gfx90a", "gfx942", "gfx1030", "gfx1100", "gfx1151", "gfx1201")
# The toolchain's hipRTC doesn't know these, so a current clang stands in for it.
CLANG_ARCHES = ("gfx950",)
ARCHES = (*HIPRTC_ARCHES, *CLANG_ARCHES)
NO_TOOLCHAIN = """\
no ROCm toolchain (hipRTC, clang and opt) in ROCM_PATH or, when that is unset, in .toolchain or \
/opt/rocm. To get one (1.4 GB, with micromamba, no GPU needed), run scripts/get-toolchain\
"""

_HERE = Path(__file__).resolve().parent
_REPOSITORY = _HERE.parents[1]
_CURRENT = _REPOSITORY / ".toolchain-current"
CURRENT_LLVM = _CURRENT / "llvm" / "bin"
_PRINT_HEADER = """\
import ctypes, sys
library = ctypes.CDLL(sys.argv[1])
size = ctypes.c_uint32.in_dll(library, "__hipRTC_header_size").value
sys.stdout.buffer.write((ctypes.c_char * size).in_dll(library, "__hipRTC_header").value)
"""
_C_FLAGS = ("-std=gnu17", "-O2", "-Wall", "-fPIC", "-march=x86-64-v3", "-ffp-contract=off")
# Each of these folders of a build can serve as ROCM_PATH.
_VIEWS = {
    "full": ("libamdhip64.so", "libhiprtc.so", "libhipblaslt.so"),
    "without-hipblaslt": ("libamdhip64.so", "libhiprtc.so"),
    "versioned": ("libamdhip64.so.7", "libhiprtc.so.7", "libhipblaslt.so.1"),
}


class SimulatorError(RuntimeError):
    """The simulator cannot be set up."""


def find_toolchain() -> Path | None:
    """Returns the folder that holds the real hipRTC and its LLVM tools, if there is one."""
    chosen = os.environ.get("ROCM_PATH")
    candidates = [Path(chosen)] if chosen else [_REPOSITORY / ".toolchain", Path("/opt/rocm")]
    for folder in candidates:
        # Under the simulator ROCM_PATH names the stand-ins, which link to their toolchain.
        link = folder / "hipsim-toolchain"
        real = (link if link.is_symlink() else folder).resolve()
        if (real / "lib" / "libhiprtc.so").exists() and _llvm_tools(real):
            return real
    return None


def environment(arch: str, **settings: str) -> dict[str, str]:
    """Returns this process's environment, plus `settings`, for a child to run simulated in."""
    if arch not in ARCHES:
        raise SimulatorError(f"unknown target {arch!r}: choose from {', '.join(ARCHES)}")
    toolchain = find_toolchain()
    if toolchain is None:
        raise SimulatorError(NO_TOOLCHAIN)
    variables = {**os.environ, **settings}
    cache = Path(variables.get("HIPSIM_CACHE") or _REPOSITORY / ".cache" / "hipsim").resolve()
    if (by_clang := arch in CLANG_ARCHES) and not (CURRENT_LLVM / "clang").exists():
        raise SimulatorError(f"{arch} needs a current clang: run scripts/get-current-llvm")
    build = _ensure_built(toolchain, cache, by_clang)
    usual = "without-hipblaslt" if variables.get("HIPSIM_HIPBLASLT") == "0" else "full"
    if (view := variables.get("HIPSIM_INSTALL") or usual) not in _VIEWS:
        raise SimulatorError(f"HIPSIM_INSTALL must be one of {', '.join(_VIEWS)}")
    variables.setdefault("DTYPESWEEP_CACHE", str(cache / "code-objects"))
    return variables | {
        "ROCM_PATH": str(build / view),
        "HIPSIM_ARCH": arch,
        "HIPSIM_BUILD": str(build),
        "HIPSIM_CACHE": str(cache),
        "HIPSIM_PYTHON": sys.executable,
    }


def _llvm_tools(toolchain: Path) -> Path | None:
    for folder in (toolchain / "llvm" / "bin", toolchain / "bin"):
        if (folder / "clang").exists() and (folder / "opt").exists():
            return folder
    return None


def _build_key(toolchain: Path, by_clang: bool) -> str:
    compiler = (toolchain / "lib" / "libhiprtc.so").resolve()
    digest = hashlib.sha256(os.fsencode(compiler))
    if by_clang:
        digest.update(os.fsencode((CURRENT_LLVM / "clang").resolve()))
    for pattern in ("launcher.py", "*.c", "runtime/*.[ch]", "device/*.[ch]", "retarget/*.py"):
        for source in sorted(_HERE.glob(pattern)):
            digest.update(source.name.encode() + source.read_bytes())
    return digest.hexdigest()[:16]


def _ensure_built(toolchain: Path, cache: Path, by_clang: bool) -> Path:
    build = cache / f"build-{_build_key(toolchain, by_clang)}"
    if build.exists():
        return build
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not build.exists():
            # Renamed into place, so that an interrupted build is never taken for a whole one.
            partial = cache / "partial"
            shutil.rmtree(partial, ignore_errors=True)
            _lay_out(toolchain, CURRENT_LLVM if by_clang else _llvm_tools(toolchain), partial)
            _compile(partial)
            hiprtc = toolchain / "lib" / "libhiprtc.so"
            if by_clang:
                hiprtc = _compile_clang_hiprtc(toolchain, partial, build)
            (partial / "real-hiprtc.so").symlink_to(hiprtc)
            partial.rename(build)
    return build


def _lay_out(toolchain: Path, llvm: Path | None, build: Path) -> None:
    (build / "kernels").mkdir(parents=True)
    (build / "llvm").symlink_to(str(llvm))
    for folder in ("retarget", "device"):
        shutil.copytree(_HERE / folder, build / folder)
    # One library under three names, so that all three share counters and device memory.
    for view, libraries in _VIEWS.items():
        (build / view / "lib").mkdir(parents=True)
        (build / view / "hipsim-toolchain").symlink_to(toolchain)
        for name in libraries:
            (build / view / "lib" / name).symlink_to("../../libhipsim.so")


def _compile(build: Path) -> None:
    runtime = sorted(map(str, _HERE.glob("runtime/*.c")))
    library = ["-D_GNU_SOURCE", "-fvisibility=hidden", "-shared", "-Wl,-Bsymbolic-functions"]
    # Kernels then link to the copy that is loaded, not to a path, so the cache can be moved.
    library.append("-Wl,-soname,libhipsim.so")
    _clang(build, *library, *runtime, "-o", "libhipsim.so", "-lm", "-ldl", "-lpthread")
    _clang(build, "-c", "-emit-llvm", "device/intrinsics.c", "-o", "intrinsics.bc")


def _compile_clang_hiprtc(toolchain: Path, partial: Path, build: Path) -> Path:
    """Builds in `partial`, with the paths that its files will have in `build`."""
    builtins = toolchain / "lib" / "libhiprtc-builtins.so"
    # What hipRTC puts before every program.
    header = subprocess.check_output([sys.executable, "-c", _PRINT_HEADER, builtins])
    (partial / "hiprtc.h").write_bytes(header)
    options = (
        *("--no-default-config", "--cuda-device-only", "--no-gpu-bundle-output", "-nogpuinc"),
        *("-D__HIPCC_RTC__", "-Wno-gnu-line-marker", "-include", build / "hiprtc.h"),
        f"--rocm-device-lib-path={_CURRENT}/device/lib/amdgcn/bitcode",
        *("-o", "-", "-x", "hip", "-"),
    )
    (partial / "clang-options").write_text(shlex.join(map(str, options)))
    paths = {"CLANG": CURRENT_LLVM / "clang", "CLANG_OPTIONS": build / "clang-options"}
    definitions = (f'-D{name}="{path}"' for name, path in paths.items())
    source, library = str(_HERE / "clang_hiprtc.c"), "libhiprtc-clang.so"
    _clang(partial, "-D_GNU_SOURCE", "-shared", *definitions, source, "-o", library)
    return Path(library)


def _clang(build: Path, *arguments: str) -> None:
    command = [str((build / "llvm").resolve() / "clang"), *_C_FLAGS, *arguments]
    result = subprocess.run(command, cwd=build, capture_output=True, text=True, check=False)
    if result.returncode:
        raise SimulatorError(f"the simulator did not compile:\n{result.stderr}")


def main(arguments: list[str]) -> int:
    if len(arguments) < 2:
        print(f"usage: scripts/hipsim {{{','.join(ARCHES)}}} COMMAND...", file=sys.stderr)
        return 2
    arch, *command = arguments
    try:
        variables = environment(arch)
    except (SimulatorError, OSError) as error:
        print(f"hipsim: {error}", file=sys.stderr)
        return 2
    # Python ignores SIGPIPE, and the command would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, variables)
    except OSError as error:
        print(f"hipsim: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
