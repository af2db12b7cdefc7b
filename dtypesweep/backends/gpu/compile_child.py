"""Compiles one program, in a process of its own: hipRTC crashes on a target it doesn't know.

Arguments: the vendor, the file to write, then the compiler's options. The source is standard input.
"""

import sys
from pathlib import Path

from dtypesweep.backends.gpu.driver import driver_class
from dtypesweep.errors import DtypesweepError


def main(vendor: str, output: str, *options: str) -> None:
    try:
        code, log = driver_class(vendor)().compile(sys.stdin.buffer.read().decode(), list(options))
    except DtypesweepError as error:
        sys.exit(str(error))
    Path(output).write_bytes(log.replace("\0", "").encode() + b"\0" + code)


if __name__ == "__main__":
    main(*sys.argv[1:])
