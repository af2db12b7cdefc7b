"""Times recorded work: after a warm-up, from a cold cache, many times."""

import time
from dataclasses import dataclass

import numpy as np

from dtypesweep.backends.base import AnyBackend, Recording

_WARM_UPS = 2
_LEAST_REPEATS = 5
_MOST_REPEATS = 30
_PATIENCE_SECONDS = 1.0
_BANDWIDTH_READS = 4


@dataclass(frozen=True)
class Timing:
    seconds: float  # the median
    spread: float  # from the 10th to the 90th percentile, over the median
    repeats: int


class Timer:
    """Lasts as long as the backend's scope in which it was made."""

    def __init__(self, backend: AnyBackend, repeats: int | None = None) -> None:
        self._backend, self._repeats = backend, repeats
        self._flush = backend.reader(backend.flush_bytes)

    def measure(self, recording: Recording, runs_recorded: int = 1) -> Timing | None:
        """None on a device that keeps no time, such as a simulator."""
        for _ in range(_WARM_UPS):
            if recording.seconds() <= 0:
                return None
        samples: list[float] = []
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while len(samples) < (self._repeats or _MOST_REPEATS):
            self._flush()
            samples.append(recording.seconds() / runs_recorded)
            if not self._repeats and len(samples) >= _LEAST_REPEATS and time.monotonic() > deadline:
                break
        low, median, high = np.percentile(samples, [10, 50, 90]).tolist()
        return Timing(median, (high - low) / median, len(samples))

    def bandwidth(self) -> float | None:
        """Bytes a second, reading a buffer much larger than any cache."""
        size = 2 * self._backend.flush_bytes
        with self._backend.scope():
            read = self._backend.reader(size)
            recording = self._backend.record(lambda: [read() for _ in range(_BANDWIDTH_READS)])
            timing = self.measure(recording, _BANDWIDTH_READS)
        return size / timing.seconds if timing else None
