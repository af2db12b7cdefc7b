import csv
import io
import os
import pty
import re
import signal
import subprocess
import sys

import pytest

from dtypesweep.backends.cpu.backend import CpuBackend
from dtypesweep.backends.cpu.host import HostBackend
from tests.helpers import MAMBA, NO_GPUS, QUICK, ROOT, TEXT, copy_checkpoint, python

CPU = "--backend", "cpu"


def on_terminal(*arguments, **env):
    leader, follower = pty.openpty()
    environment = {**os.environ, "COLUMNS": "80", "TERM": "xterm", "NO_COLOR": "", **env}
    command = [sys.executable, "-m", "dtypesweep", *map(str, arguments)]
    streams = {"stdout": follower, "stderr": follower}
    with subprocess.Popen(command, env=environment, cwd=ROOT, **streams) as child:
        os.close(follower)
        output = b""
        while chunk := _read(leader):
            output += chunk
    os.close(leader)
    assert child.returncode == 0, output
    return output.decode()


def _read(descriptor):
    try:
        return os.read(descriptor, 4096)
    except OSError:
        return b""


@pytest.mark.parametrize("flag", [("--dtype", "FP16"), ("-dtype", "half"), ("-dtype=float16",)])
def test_plain_lines(cli, flag):
    row, summary = cli(*CPU, *flag).out.splitlines()
    start = r"float16    shape=\[1 3 8\] checksum=-0\.0166774\d+ bits=16 format_error=\S+ kernel_e"
    assert re.fullmatch(start + ".* PASS", row)
    assert summary == (
        "Mamba dtypes=1; activations=float32; parameters=native dtype; backend=cpu; "
        "model=smoke; scale=tensor"
    )


def test_json_fields(cli):
    report = cli(*CPU, "--dtype", "int4", "--format", "json").json
    assert (report["schema"], report["complete"], report["backend"]) == (1, True, "cpu")
    (row,) = report["results"]
    assert (row["status"], row["bits"], row["shape"], row["weight_bytes"]) == (
        "pass",
        4,
        [1, 3, 8],
        200,
    )
    assert row["bits_per_weight"] == pytest.approx(8 * 200 / 384)
    assert (len(row["probes"]), row["perplexity"], row["kl"], row["top1"]) == (4, None, None, None)


def test_nan_is_null_and_fails(cli, monkeypatch):
    monkeypatch.setattr(CpuBackend, "scan", lambda self, scan, out: out.fill(float("nan")))
    for verify in "sample", "off":
        run = cli(*CPU, "--dtype", "int4", "--format", "json", "--verify", verify)
        (row,) = run.json["results"]
        assert (run.code, row["status"], row["checksum"]) == (1, "fail", None)


def test_extended_formats_are_a_separate_claim(cli):
    assert "dtypes=34; extended formats=6;" in cli(*CPU, "--dtype", "all,extended").out
    assert "not among the 34" in cli(*CPU, "--dtype", "int4,mxfp4", "--format", "table").out


@pytest.mark.parametrize("style", ["table", "plain", "json", "csv", "markdown"])
@pytest.mark.parametrize(
    ("arguments", "word"),
    [
        ((*CPU, "--dtype", "int4"), "int4"),
        (("--model", MAMBA, *QUICK, "--dtype", "int4"), "int4"),
        (("--dry-run",), "uintptr"),
        (("list",), "bf16"),
        (("check", *CPU, "--op", "score"), "vocabulary"),
        (("sensitivity", "--model", MAMBA, *QUICK), "A_log"),
        (("bench", *CPU, "--op", "scan", "--shape", "1x99x999", "--repeats", 1), "scan"),
        (("doctor",), "cpu"),
    ],
)
def test_every_command_has_every_format(cli, monkeypatch, style, arguments, word):
    monkeypatch.setattr(HostBackend, "flush_bytes", 1 << 20)
    run = cli(*arguments, "--format", style)
    assert run.code == 0
    assert word in run.out
    if style == "json":
        assert run.json["complete"]
    if style == "csv":
        assert len({len(row) for row in csv.reader(io.StringIO(run.out))}) == 1


@pytest.mark.parametrize(
    ("name", "start"), [("r.json", "{"), ("r.CSV", "dtype,"), ("r.md", "smoke"), ("r.txt", "int4")]
)
def test_the_extension_picks_the_format(cli, tmp_path, name, start):
    run = cli(*CPU, "--dtype", "int4", "--output", tmp_path / name)
    assert (run.code, run.out) == (0, "")
    assert (tmp_path / name).read_text().startswith(start)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_names_stay_text(cli, tmp_path):
    folder = copy_checkpoint("mamba", tmp_path / "[red]a|b*<i>\x1b:smile:")
    run = "--model", folder, *QUICK, "--dtype", "int4", "--format"
    assert "[red]a|b*<i>\\x1b:smile:" in "".join(cli(*run, "table").out.split())
    assert r"\[red\]a\|b\*\<i\>" in cli(*run, "markdown").out
    assert "\x1b" not in cli(*run, "plain").out


def test_csv_cells_are_not_formulas(cli, monkeypatch):
    from dtypesweep import BackendError

    def fail(*_):
        raise BackendError('=HYPERLINK("x"),\ny')

    monkeypatch.setattr(CpuBackend, "hash_matrix", fail)
    (row,) = csv.DictReader(io.StringIO(cli(*CPU, "--dtype", "i4", "--format", "csv").out))
    assert row["message"] == '\'=HYPERLINK("x"), y'


@pytest.mark.parametrize("arguments", [CPU, ("--model", MAMBA, *QUICK)])
def test_a_terminal_gets_progress_and_a_table_of_80_columns(arguments):
    output = on_terminal(*arguments)
    assert "/34" in output
    assert re.search(r"\x1b\[32mPASS", output)
    table = re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", output).splitlines()
    assert max(map(len, table)) <= 80
    assert sum(bool(re.match(r"\w+ .* PASS *$", line)) for line in table) == 34


def test_no_color():
    output = on_terminal(*CPU, "--dtype", "int4", NO_COLOR="1")
    assert re.search(r"int4 .* PASS", output)
    assert not re.search(r"\x1b\[(\d+;)*3\d", output)


def test_ctrl_c_keeps_the_finished_rows(cli, monkeypatch, tmp_path):
    pack = CpuBackend.pack

    def interrupted(self, source, storage):
        if storage.dtype.name == "float16":
            raise KeyboardInterrupt
        return pack(self, source, storage)

    monkeypatch.setattr(CpuBackend, "pack", interrupted)
    run = cli(*CPU, "--format", "json")
    assert (run.code, run.json["complete"], len(run.json["results"])) == (130, False, 2)


@pytest.mark.parametrize("stop", ["interrupt", "close"])
def test_a_real_signal_or_closed_pipe_prints_no_traceback(stop):
    command = [sys.executable, "-m", "dtypesweep", *CPU, "--model", MAMBA, "--text", TEXT]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}

    def allow_interrupts():
        signal.signal(signal.SIGINT, signal.default_int_handler)

    with subprocess.Popen(command, text=True, preexec_fn=allow_interrupts, **pipes) as child:
        assert child.stdout.readline().startswith("float64")
        if stop == "interrupt":
            child.send_signal(signal.SIGINT)
            assert "INCOMPLETE" in child.stdout.read()
            assert child.wait() == 130
        child.stdout.close()
        assert child.stderr.read() == ""
        assert child.wait() == (130 if stop == "interrupt" else 141)


@pytest.mark.parametrize(
    ("arguments", "absent"),
    [
        ("--help", "rocm hip cuda numpy rich"),
        ("--format=plain", "gguf rich tokenizers safetensors huggingface_hub matplotlib"),
    ],
)
def test_heavy_imports_are_lazy(arguments, absent):
    run = python("-X", "importtime", "-m", "dtypesweep", arguments, env=NO_GPUS)
    imported = {line.split("|")[-1].strip().split(".")[0] for line in run.err.splitlines()}
    assert run.code == 0
    assert "click" in imported
    assert not imported & {*absent.split(), "torch"}
