"""Nothing that the user has is destroyed, and no stale report stands."""

import json
import subprocess
import sys

import pytest

from tests.helpers import CHECKPOINTS, DATA, MAMBA, NO_GPUS, QUICK, ROOT, command, copy_checkpoint

INT4 = "--backend", "cpu", "--dtype", "int4"
SMOKE = DATA / "reports" / "schema-1-smoke.json"


def shell(line, folder):
    """Runs a line of bash in which `sweep` is the command."""
    function = f'sweep() {{ PYTHONPATH="{ROOT}" "{sys.executable}" -m dtypesweep "$@"; }}; '
    done = subprocess.run(["bash", "-c", function + line], capture_output=True, cwd=folder)
    return done.returncode, done.stderr.decode()


def test_bad_arguments_leave_the_old_output(cli, tmp_path):
    (old := tmp_path / "r.json").write_text("old")
    cli("--model", tmp_path / "absent", "--output", old).assert_refused("absent")
    cli("--scale", "row", "--output", old).assert_refused("row")
    cli("--model", MAMBA, "--text", old, "--output", old).assert_refused("overwrite")
    assert old.read_text() == "old"


@pytest.mark.parametrize("subcommand", [(), ("sensitivity",), ("bench",)])
@pytest.mark.parametrize("name", sorted(path.name for path in CHECKPOINTS["mamba2"].iterdir()))
def test_no_file_of_a_checkpoint_is_overwritten(cli, tmp_path, subcommand, name):
    folder = copy_checkpoint("mamba2", tmp_path / "m")
    (link := tmp_path / "link.json").symlink_to(folder / name)
    cli(*subcommand, "--model", folder, *QUICK, "--output", link).assert_refused("overwrite")
    assert link.read_bytes() == (CHECKPOINTS["mamba2"] / name).read_bytes()


def test_a_compared_report_is_not_overwritten(cli, tmp_path):
    (report := tmp_path / "a.json").write_bytes(SMOKE.read_bytes())
    cli("compare", SMOKE, report, "--output", report).assert_refused("overwrite")


def test_a_log_is_appended_to(tmp_path):
    (log := tmp_path / "log").write_text("earlier\n")
    assert shell(f"sweep {' '.join(INT4)} --output /dev/stdout >> log", tmp_path)[0] == 0
    assert log.read_text().startswith("earlier\nint4 ")


def test_a_report_may_come_through_a_pipe(tmp_path):
    assert shell(f"sweep compare '{SMOKE}' <(cat '{SMOKE}')", tmp_path) == (0, "")


@pytest.mark.parametrize(
    ("redirection", "code", "lines"),
    [("<&-", 0, 0), ("2>&-", 0, 0), (">&-", 2, 1), (">/dev/full", 1, 1)],
)
def test_closed_streams_work_or_fail_in_one_line(tmp_path, redirection, code, lines):
    found, complaint = shell(f"sweep {' '.join(INT4)} {redirection}", tmp_path)
    assert (found, complaint.count("\n")) == (code, lines), complaint


def test_a_run_that_failed_leaves_no_stale_report(cli, tmp_path):
    (after := tmp_path / "after.json").write_bytes(SMOKE.read_bytes())
    options = "--backend", "cuda", "--require-gpu", "--output", after
    assert command(*options, env=NO_GPUS).code == 3
    assert json.loads(after.read_text())["complete"] is False
    cli("compare", SMOKE, after).assert_refused("after.json is incomplete", "GPU is required")


def test_a_format_that_belies_the_extension_is_obeyed_with_a_warning(cli, tmp_path):
    run = cli(*INT4, "--format", "table", "--output", tmp_path / "a.json")
    assert (run.code, "a.json gets table" in run.err) == (0, True)
    assert "verdict" in (tmp_path / "a.json").read_text()
