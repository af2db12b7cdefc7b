"""The compiler's processes, with a stand-in for the vendor's library that misbehaves on request."""

import os
import signal
import time
from contextlib import closing
from dataclasses import dataclass

import pytest

from dtypesweep.backends.gpu.compiler import Compiler
from dtypesweep.backends.gpu.driver import Target
from dtypesweep.errors import BackendError
from tests.helpers import python

# Python imports this as each worker starts. The "source" is an expression, and the code its value.
STAND_IN = """
import os, signal, tempfile
from dtypesweep.backends.gpu.cuda import CudaDriver
from dtypesweep.errors import BackendError

def refuse(log):
    raise BackendError(log)

CudaDriver.compile = lambda self, source, options: (str(eval(source)).encode(), "")
"""


@dataclass(frozen=True)
class Expression:
    text: str

    def source(self, target):
        return self.text


class Driver:
    def compiler(self):
        return "stand-in"

    def options(self, target):
        return []


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(STAND_IN)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("DTYPESWEEP_CACHE", str(tmp_path / "cache"))
    with closing(Compiler(Driver(), Target("cuda", "sm_90", 32, None))) as compiler:
        yield compiler


def value(compiler, text):
    return compiler.get(Expression(text)).code.decode()


def assert_gone(process):
    with pytest.raises(ProcessLookupError):
        os.kill(int(process), 0)


def test_one_worker_serves_many_programs_and_leaves_nothing(compiler):
    process = value(compiler, "os.getpid()")
    assert value(compiler, "os.write(1, b'noise') and os.getpid()") == process
    scratch = value(compiler, "tempfile.mkdtemp()")
    compiler.close()
    assert_gone(process)
    assert not os.path.exists(scratch)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("refuse('line 3: no such type')", "for sm_90: line 3: no such type"),
        (
            "os.write(2, b'out of registers') and os.abort()",
            r"crashed \(signal 6\): out of registers$",
        ),
        ("os.kill(os.getpid(), signal.SIGKILL)", "the compiler was killed by signal 9$"),
        ("1 / 0", r"(?s)exited with 1.*ZeroDivisionError"),
    ],
)
def test_a_failure_names_its_cause_and_spares_the_next_program(compiler, source, words):
    with pytest.raises(BackendError, match=words):
        value(compiler, source)
    assert value(compiler, "6 * 7") == "42"


def test_the_worker_of_a_parent_that_dies_tidies_up(tmp_path):
    script = (
        "import os; from dtypesweep.backends.gpu.worker import Worker; kept = Worker('cuda', []); "
        "print(*os.listdir(os.environ['TMPDIR']), flush=True); os._exit(9)"
    )
    scratch = tmp_path / python("-c", script, env={"TMPDIR": tmp_path}).out.strip()
    assert scratch != tmp_path
    deadline = time.monotonic() + 60
    while scratch.exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not scratch.exists()


def test_an_idle_worker_outlives_ctrl_c_and_is_replaced_if_killed(compiler):
    process = int(value(compiler, "os.getpid()"))
    os.kill(process, signal.SIGINT)
    assert int(value(compiler, "+os.getpid()")) == process
    os.kill(process, signal.SIGKILL)
    os.waitid(os.P_PID, process, os.WEXITED | os.WNOWAIT)
    assert value(compiler, "6 * 7") == "42"


def test_programs_begun_together_get_their_own_code(compiler):
    for number in range(40):
        compiler.begin(Expression(f"{number} ** 2"))
    assert [int(value(compiler, f"{n} ** 2")) for n in range(40)] == [n**2 for n in range(40)]


def test_closing_ends_a_compilation_that_is_under_way(compiler, tmp_path):
    marker = tmp_path / "process"
    compiler.begin(Expression(f"os.symlink(str(os.getpid()), {str(marker)!r}) or signal.pause()"))
    while not marker.is_symlink():
        time.sleep(0.01)
    compiler.close()
    assert_gone(os.readlink(marker))
