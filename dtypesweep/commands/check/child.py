"""The start of a process that checks one device. It imports nothing heavy until ROCm is ready."""

import os
import signal
import warnings
from contextlib import suppress
from multiprocessing.connection import Connection

from dtypesweep.arguments import ON_COMMAND_LINE
from dtypesweep.backends.vendors import prepare_process
from dtypesweep.errors import DtypesweepError, DtypesweepWarning


def serve(parent: Connection) -> None:
    """Takes a request. Sends the device, each row, and then the report or why there is none."""
    # The parent hears Ctrl-C too, gives the warnings, and owns standard output.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    warnings.simplefilter("ignore", DtypesweepWarning)
    os.dup2(2, 1)
    ON_COMMAND_LINE.set(True)
    prepare_process()
    from dtypesweep.commands.check.suite import run_checks

    with suppress(EOFError, ConnectionError):
        try:
            parent.send(run_checks(parent.recv(), on_row=parent.send, on_open=parent.send))
        except DtypesweepError as error:
            parent.send(str(error))
