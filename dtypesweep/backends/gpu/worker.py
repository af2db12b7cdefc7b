"""A compiler in a process of its own, because hipRTC crashes on a target that it doesn't know.

Starting one costs as much as a small program does, so each serves many. Sources go down its
standard input, and a reply comes back for each.
"""

import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import IO, cast

from dtypesweep.backends.gpu.driver import driver_class
from dtypesweep.errors import BackendError, DtypesweepError
from dtypesweep.parallel import child_environment

_LOG_CHARACTERS = 2000


class Crash(BackendError):
    """The compiler died of a fault of its own."""


class Worker:
    def __init__(self, vendor: str, options: list[str]) -> None:
        # Its own, so that a compiler that dies leaves no files behind.
        self._scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._complaints = Path(self._scratch.name, "stderr")
        with self._complaints.open("wb") as complaints:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, self._scratch.name, vendor, *options],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=complaints,
                env=child_environment() | {"TMPDIR": self._scratch.name},
            )
        self._requests = cast(IO[bytes], self._process.stdin)
        self._replies = cast(IO[bytes], self._process.stdout)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def compile(self, source: str) -> tuple[bytes, str]:
        """Gives the code object and the log."""
        try:
            pickle.dump(source, self._requests)
            self._requests.flush()
            code, log = pickle.load(self._replies)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise self._death() from error
        if code is None:
            raise BackendError(log[:_LOG_CHARACTERS])
        return code, log

    def _death(self) -> BackendError:
        # One that is still running has garbled a reply.
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self.kill()
        status = self._process.wait()
        last_words = self._complaints.read_text(errors="replace").strip()[-_LOG_CHARACTERS:]
        detail = f": {last_words}" if last_words else ""
        if -status in (signal.SIGSEGV, signal.SIGABRT):
            return Crash(f"the compiler crashed (signal {-status}){detail}")
        ending = f"was killed by signal {-status}" if status < 0 else f"exited with {status}"
        return BackendError(f"the compiler {ending}{detail}")

    def kill(self) -> None:
        """This is safe while another thread waits in `compile`."""
        self._process.kill()

    def close(self) -> None:
        self.kill()
        self._process.wait()
        for stream in self._requests, self._replies:
            with suppress(OSError):  # a request may be left in the buffer
                stream.close()
        self._scratch.cleanup()


def _serve(scratch: str, vendor: str, *options: str) -> None:
    # Ctrl-C reaches the whole process group, and the parent may choose to carry on.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Whatever the compiler prints must stay out of the replies.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    driver = driver_class(vendor)()
    with suppress(EOFError, BrokenPipeError):
        while True:
            source = pickle.load(sys.stdin.buffer)
            reply: tuple[bytes | None, str]
            try:
                reply = driver.compile(source, list(options))
            except DtypesweepError as error:
                reply = None, str(error)
            pickle.dump(reply, replies)
            replies.flush()
    # The parent has died, or it would have killed this process and tidied up itself.
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
