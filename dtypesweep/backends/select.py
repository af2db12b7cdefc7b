"""Opens the first backend that is available, and says why the others were not."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from dtypesweep.arguments import check_callback, check_integer, option
from dtypesweep.backends.base import Backend
from dtypesweep.backends.vendors import BACKENDS, COMPILED, KERNEL_SETS, VENDORS, is_gpu
from dtypesweep.errors import BackendUnavailable, DtypesweepWarning, InputError, NoGpu


@dataclass(frozen=True)
class Skip:
    backend: str
    reason: str
    cure: str = ""

    @property
    def explanation(self) -> str:
        return f"{self.reason}; {self.cure}" if self.cure else self.reason

    def __str__(self) -> str:
        return f"SKIP: {VENDORS[self.backend]} unavailable ({self.explanation})"


@dataclass(frozen=True)
class BackendRequest:
    """Where to run. `on_skip` hears of each unavailable backend at once."""

    backend: str = "auto"
    device: int | None = None
    kernels: str | None = None
    require_gpu: bool = False
    on_skip: Callable[[Skip], None] | None = None

    def __post_init__(self) -> None:
        if self.backend not in ("auto", *BACKENDS):
            raise InputError(f"backend must be auto, {', '.join(BACKENDS)}, not {self.backend!r}")
        if self.kernels not in (None, *KERNEL_SETS, COMPILED):
            raise InputError(f"kernels must be portable, matrix or compiled, not {self.kernels!r}")
        check_integer("device", self.device, 0, 2**31 - 1)
        check_callback("on_skip", self.on_skip)
        if self.backend != "auto" and not is_gpu(self.backend) and self.gpu_option:
            raise InputError(f"{self.gpu_option} cannot apply to {option('backend', self.backend)}")
        if self.kernels == COMPILED and (is_gpu(self.backend) or self.gpu_option):
            other = self.gpu_option or option("backend", self.backend)
            raise InputError(
                f"{option('kernels', COMPILED)} is the CPU's, and cannot go with {other}"
            )

    @property
    def candidates(self) -> tuple[str, ...]:
        """Names the backends to try, in order."""
        if self.backend != "auto":
            return (self.backend,)
        return ("cpu",) if self.kernels == COMPILED else BACKENDS

    @property
    def gpu_option(self) -> str | None:
        given = {
            option("require_gpu"): self.require_gpu,
            option("device"): self.device is not None,
            option("kernels", "matrix"): self.kernels == "matrix",
        }
        return next((name for name, is_given in given.items() if is_given), None)


def open_named(name: str, device: int | None = None, kernels: str | None = None) -> Backend:
    # The casts hide a backend's own tensor type, and hold as it is only given what it made.
    if not is_gpu(name):
        from dtypesweep.backends.cpu.backend import CpuBackend

        return cast(Backend, CpuBackend(kernels))
    from dtypesweep.backends.gpu.driver import choose_device, driver_class

    driver = driver_class(name)()
    count = driver.device_count()
    chosen = choose_device(driver, count, device)
    from dtypesweep.backends.gpu.backend import GpuBackend

    return cast(Backend, GpuBackend(driver, chosen, kernels, count))


def note_absence(vendor: str, absence: BackendUnavailable, backend_request: BackendRequest) -> Skip:
    skip = Skip(vendor, absence.reason, absence.cure)
    if backend_request.on_skip:
        backend_request.on_skip(skip)
    return skip


def refuse_no_gpu(backend_request: BackendRequest, skipped: list[Skip]) -> None:
    """Raises, unless the one backend that was named may simply be skipped."""
    reasons = "; ".join(f"{VENDORS[skip.backend]}: {skip.explanation}" for skip in skipped)
    if backend_request.require_gpu:
        raise NoGpu(f"a GPU is required, and none is available ({reasons})")
    if backend_request.backend == "auto":
        raise InputError(
            f"{backend_request.gpu_option} needs a GPU, and none is available ({reasons})"
        )


def open_backend(backend_request: BackendRequest) -> tuple[Backend | None, list[Skip]]:
    """No backend comes back only when the one that was named is unavailable."""
    skipped: list[Skip] = []
    for name in backend_request.candidates:
        if not is_gpu(name) and backend_request.gpu_option:
            break
        try:
            backend = open_named(name, backend_request.device, backend_request.kernels)
        except BackendUnavailable as absence:
            skipped.append(note_absence(name, absence, backend_request))
            continue
        for message in backend.identity.warnings:
            warnings.warn(message, DtypesweepWarning, stacklevel=1)
        return backend, skipped
    refuse_no_gpu(backend_request, skipped)
    return None, skipped
