"""Finds ROCm's libraries as they are really installed, and loads hip-python's bindings to them."""

import ctypes
import functools
import importlib
import math
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from dtypesweep.backends.gpu import absence

_DEFAULT_ROOT = "/opt/rocm"
_SYSTEM_FOLDERS = "/usr/local/lib", "/usr/lib64", "/usr/lib/x86_64-linux-gnu", "/usr/lib"


def _named_root() -> str | None:
    return os.environ.get("ROCM_PATH") or os.environ.get("ROCM_HOME")


def root() -> Path:
    return Path(_named_root() or _DEFAULT_ROOT)


def preload_cpp_runtime() -> None:
    """Call before NumPy loads the system's libstdc++, which is too old for conda-forge's HIP."""
    with suppress(OSError):
        ctypes.CDLL(str(root() / "lib" / "libstdc++.so.6"))


def _system_folders() -> list[Path]:
    """Gives where ROCm's own packages go, and where the system's loader looks."""
    folders = [] if _named_root() else sorted(Path("/opt").glob("rocm*/lib"))
    for listing in sorted(Path("/etc/ld.so.conf.d").glob("*.conf")):
        with suppress(OSError):
            lines = listing.read_text(errors="replace").splitlines()
            folders += [Path(line.strip()) for line in lines if line.startswith("/")]
    return [*folders, *map(Path, _SYSTEM_FOLDERS)]


def _version(library: Path) -> tuple[float, ...]:
    """An unversioned link has its target's version. An unversioned file outranks them all."""
    for name in library.name, library.resolve().name:
        if numbers := re.findall(r"\.(\d+)", name):
            return tuple(map(int, numbers))
    return (math.inf,)


def newest_library(name: str, folders: list[Path]) -> Path | None:
    paths = (path for folder in folders for path in sorted(folder.glob(f"lib{name}.so*")))
    is_version = re.compile(r"(\.\d[\w-]*)*").fullmatch
    found = [p for p in paths if is_version(p.name.partition(".so")[2]) and os.path.isfile(p)]
    return max(found, key=_version, default=None)


def _search(name: str) -> Path | None:
    """Folders that the user named come before the system's, whatever those hold."""
    named = [root() / "lib", root() / "lib64"] if _named_root() else []
    on_path = [*map(Path, filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)))]
    # The other libraries should be of the runtime's own release.
    runtime = Path() if name == "amdhip64" else Path(library_path("amdhip64"))
    beside = [runtime.parent] if runtime.is_absolute() else []
    for folders in beside, named, on_path, _system_folders():
        if found := newest_library(name, folders):
            return found.absolute()
    return None


def _with_versioned_names(lookup: Callable[..., bytes]) -> Callable[..., bytes]:
    """hip-python knows only unversioned names, which a runtime-only package lacks."""

    def find(name: str, *rest: object) -> bytes:
        try:
            path = lookup(name, *rest)
        except Exception:  # rocm_sdk raises all sorts for a library whose wheel is not installed
            path = f"lib{name}.so".encode()
        return path if os.path.dirname(path) else os.fsencode(_search(name) or path)

    return find


@functools.cache
def _library_lookup() -> Callable[..., bytes]:
    paths = importlib.import_module("rocm.bindings.util.paths")
    lookup = _with_versioned_names(paths.get_library_path)
    # Each binding imports this name when its library is first needed.
    vars(paths)["get_library_path"] = lookup
    return lookup


def library_path(name: str) -> str:
    """Gives the file that hip-python opens, or a bare name for the system's loader to find."""
    return os.fsdecode(_library_lookup()(name))


def bindings(name: str) -> ModuleType:
    # The `hip` package would import every library's bindings, which takes three times as long.
    try:
        _library_lookup()
        return importlib.import_module(f"rocm.bindings.{name}")
    except (ImportError, OSError) as error:
        raise absence.no_hip_python(error) from error
