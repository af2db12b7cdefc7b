"""Opens the first backend that is available, and says why the others were not."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

from dtypesweep.arguments import check_callback, check_integer
from dtypesweep.backends.base import AnyBackend
from dtypesweep.errors import BackendUnavailable, DtypesweepWarning, InputError, NoGpu

GPU_TITLES = {"rocm": "ROCm", "cuda": "CUDA"}
BACKENDS = (*GPU_TITLES, "cpu")
KERNELS = ("portable", "matrix")


@dataclass(frozen=True)
class Skip:
    backend: str
    reason: str
    cure: str = ""

    @property
    def explanation(self) -> str:
        return f"{self.reason}; {self.cure}" if self.cure else self.reason

    def __str__(self) -> str:
        return f"SKIP: {GPU_TITLES[self.backend]} unavailable ({self.explanation})"


@dataclass(frozen=True)
class Choice:
    """Where to run. `on_skip` hears of each unavailable backend at once."""

    backend: str = "auto"
    device: int | None = None
    kernels: str | None = None
    require_gpu: bool = False
    on_skip: Callable[[Skip], None] | None = None

    def __post_init__(self) -> None:
        if self.backend not in ("auto", *BACKENDS):
            raise InputError(f"backend must be auto, rocm, cuda or cpu, not {self.backend!r}")
        if self.kernels not in (None, *KERNELS):
            raise InputError(f"kernels must be portable or matrix, not {self.kernels!r}")
        check_integer("device", self.device, 0, 2**31 - 1)
        check_callback("on_skip", self.on_skip)
        if self.backend == "cpu" and (option := self.gpu_option):
            raise InputError(f"{option} cannot apply to --backend cpu")

    @property
    def gpu_option(self) -> str | None:
        given = {
            "--require-gpu": self.require_gpu,
            "--device": self.device is not None,
            "--kernels matrix": self.kernels == "matrix",
        }
        return next((option for option, is_given in given.items() if is_given), None)


def open_named(name: str, device: int | None = None, kernels: str | None = None) -> AnyBackend:
    if name == "cpu":
        from dtypesweep.backends.cpu import CpuBackend

        return CpuBackend()
    from dtypesweep.backends.gpu.driver import choose_device, driver_class

    driver = driver_class(name)()
    count = driver.device_count()
    chosen = choose_device(driver, count, device)
    from dtypesweep.backends.gpu.backend import GpuBackend

    return GpuBackend(driver, chosen, kernels, count)


def count_gpus(vendor: str) -> int:
    """At least one, or BackendUnavailable."""
    from dtypesweep.backends.gpu.driver import driver_class

    return driver_class(vendor)().device_count()


def note_absence(vendor: str, absence: BackendUnavailable, choice: Choice) -> Skip:
    skip = Skip(vendor, absence.reason, absence.cure)
    if choice.on_skip:
        choice.on_skip(skip)
    return skip


def refuse_no_gpu(choice: Choice, skipped: list[Skip]) -> None:
    """Raises, unless the one backend that was named may simply be skipped."""
    reasons = "; ".join(f"{GPU_TITLES[skip.backend]}: {skip.explanation}" for skip in skipped)
    if choice.require_gpu:
        raise NoGpu(f"a GPU is required, and none is available ({reasons})")
    if choice.backend == "auto":
        raise InputError(f"{choice.gpu_option} needs a GPU, and none is available ({reasons})")


def open_backend(choice: Choice) -> tuple[AnyBackend | None, list[Skip]]:
    """No backend comes back only when the one that was named is unavailable."""
    skipped: list[Skip] = []
    for name in BACKENDS if choice.backend == "auto" else (choice.backend,):
        if name == "cpu" and choice.gpu_option:
            break
        try:
            backend = open_named(name, choice.device, choice.kernels)
        except BackendUnavailable as absence:
            skipped.append(note_absence(name, absence, choice))
            continue
        for message in backend.identity.warnings:
            warnings.warn(message, DtypesweepWarning, stacklevel=1)
        return backend, skipped
    refuse_no_gpu(choice, skipped)
    return None, skipped
