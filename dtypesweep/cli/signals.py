"""Makes a request to end act as Ctrl-C does, so that drafts are removed and rows are reported."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

# Windows has no SIGHUP.
_ENDINGS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextmanager
def ending_as_interrupts() -> Iterator[None]:
    """A signal that is ignored, as SIGHUP is under nohup, stays so."""
    with ExitStack() as restored:
        for ending in _ENDINGS if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(ending) == signal.SIG_DFL:
                restored.callback(signal.signal, ending, signal.SIG_DFL)
                signal.signal(ending, signal.default_int_handler)
        yield
