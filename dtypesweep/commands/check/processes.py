"""Runs checks in a process for each device, side by side, and survives what kills one."""

import multiprocessing
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from multiprocessing.connection import wait

from dtypesweep.commands.check.child import serve
from dtypesweep.commands.check.records import (
    CheckedDevice,
    CheckReport,
    CheckRequest,
    CheckRow,
    device_label,
)

_EXIT_PATIENCE_SECONDS = 10


def device_error(device: CheckedDevice, cause: str) -> CheckRow:
    """Makes the row for a failure that belongs to a device, and not to one check."""
    target = device.device["target"] if device.device else "unknown"
    return CheckRow("device", "device", None, target, "error", message=cause, device=device.label)


class DeviceProcess:
    """`device`, `rows` and `warnings` hold what it has reported so far."""

    def __init__(self, request: CheckRequest, on_row: Callable[[CheckRow], None]) -> None:
        backend_request = replace(request.backend_request, require_gpu=True, on_skip=None)
        self._request, self._on_row = replace(request, backend_request=backend_request), on_row
        label = device_label(backend_request.backend, backend_request.device)
        self.device = CheckedDevice(label, backend_request.backend)
        self.rows: list[CheckRow] = []
        self.warnings: list[str] = []

    def start(self) -> None:
        # A GPU's runtime does not work in a fork of the process that loaded it.
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self._process = context.Process(target=serve, args=(theirs,), daemon=True)
        with theirs:
            self._process.start()

    def send_request(self) -> None:
        with suppress(ConnectionError):  # `receive` says why it died
            self.connection.send(self._request)
        self._heard = time.monotonic()

    def _add(self, row: CheckRow) -> None:
        self.rows.append(row)
        self._on_row(row)

    @property
    def patience_left(self) -> float:
        return self._heard + self._request.timeout - time.monotonic()

    def _during(self) -> str:
        left = self._request.jobs[len(self.rows) :]
        if not (left and self.device.device):
            return ""
        return f" during `{left[0][0].name}`; checks not run: {len(left)}"

    def _death(self) -> str:
        self._process.join(_EXIT_PATIENCE_SECONDS)
        code = self._process.exitcode or 0
        ending = f"died ({signal.strsignal(-code)})" if code < 0 else f"exited with {code}"
        return f"its process {ending}{self._during()}"

    def give_up_if_hung(self) -> bool:
        """Says whether it did."""
        if self.patience_left > 0 or self.connection.poll():
            return False
        self._process.kill()
        seconds = self._request.timeout
        self._add(device_error(self.device, f"hung: no progress for {seconds} s{self._during()}"))
        return True

    def receive(self) -> bool:
        """Takes one message, and says whether more will come."""
        try:
            message = self.connection.recv()
        except (EOFError, OSError):
            message = self._death()
        self._heard = time.monotonic()
        if isinstance(message, CheckedDevice):
            self.device = message
        elif isinstance(message, CheckRow):
            self._add(message)
        else:
            if isinstance(message, CheckReport):
                self.warnings, message = message.warnings, message.error
            if message:
                self._add(device_error(self.device, message))
            self._process.join(_EXIT_PATIENCE_SECONDS)
            return False
        return True

    def close(self) -> None:
        self._process.kill()
        self._process.join(_EXIT_PATIENCE_SECONDS)
        # One that is stuck in a driver outlives even that, and Python would wait for it at exit.
        multiprocessing.process._children.discard(self._process)  # type: ignore[attr-defined]
        self.connection.close()


def run_side_by_side(processes: list[DeviceProcess]) -> None:
    with ExitStack() as started:
        for process in processes:
            process.start()
            started.enter_context(closing(process))
        for process in processes:
            process.send_request()
        running = list(processes)
        while running:
            patience = min(process.patience_left for process in running)
            ready = wait([process.connection for process in running], max(patience, 0))
            running = [
                child
                for child in running
                if (child.receive() if child.connection in ready else not child.give_up_if_hung())
            ]
