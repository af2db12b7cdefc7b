"""Qualifying a machine of several GPUs, and docs/ci.md's recipe for a change of driver."""

import json
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests.helpers import DATA, ROOT
from tests.hipsim.launcher import environment
from tests.rocm.running import on_rocm, simulated, with_a_changed_kernel

pytestmark = pytest.mark.toolchain

THREE = {"HIPSIM_DEVICES": "gfx942,gfx942,gfx1100"}
EVERY_GPU = "check", "--device", "all", "--op", "score", "--iterations", 1


def test_one_report_and_one_junit_file_name_every_gpu(tmp_path):
    report = on_rocm("gfx942", *EVERY_GPU, "--junit", tmp_path / "j.xml", **THREE)
    labels = ["rocm:0", "rocm:1", "rocm:2"]
    assert [device["label"] for device in report["devices"]] == labels
    assert [row["device"] for row in report["results"]] == sorted(labels * 3)
    assert (report["results"][-1]["target"], report["gpus_left_out"]) == ("gfx1100", 0)
    cases = ElementTree.parse(tmp_path / "j.xml").findall("testcase")
    assert [case.get("classname").split(".")[0] for case in cases] == sorted(labels * 3)
    assert all(float(case.get("time")) > 0 for case in cases)


def test_gpus_that_were_left_out_are_counted():
    run = simulated("gfx942", "check", "--op", "score", **THREE)
    assert "2 other GPU(s) left out" in run.out.splitlines()[-1]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("hipModuleLaunchKernel:1:-1", "died (Aborted) during `score tokens=3"),
        ("hipModuleLaunchKernel:1:-2", "hung: no progress for 40 s during `score tokens=3"),
        ("hipStreamCreateWithFlags", "hipStreamCreateWithFlags failed"),
    ],
)
def test_one_faulty_gpu_does_not_stop_the_rest(fault, words):
    settings = THREE | {"HIPSIM_FAIL": fault, "HIPSIM_FAIL_DEVICE": 1}
    run = simulated("gfx942", *EVERY_GPU, "--timeout", 40, **settings)
    first, faulty, last, total = run.out.splitlines()[-4:]
    assert (run.code, words in run.out) == (1, True)
    assert all(line.endswith("3 passed, 0 failed, 0 skipped") for line in (first, last))
    assert re.fullmatch("rocm:1 .* 1 failed, 0 skipped; NOTHING PASSED", faulty)
    assert total.startswith("6 passed, 1 failed")


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ((), 0),
        (("--require-gpu",), 3),
        (("--backend", "rocm"), 0),
        (("--backend", "rocm", "--fail-on-skip"), 1),
    ],
)
def test_every_gpu_of_none(options, code):
    run = simulated("gfx942", *EVERY_GPU, *options, HIPSIM_DEVICES="none")
    assert (run.code, "GPUs=1" in run.out) == (code, False)


@pytest.mark.parametrize(("devices", "code"), [("gfx942", 0), ("none", 3)])
def test_doctor_can_require_a_gpu(devices, code):
    run = simulated("gfx942", "doctor", "--require-gpu", HIPSIM_DEVICES=devices)
    assert (run.code, "cpu: PASS" in run.out) == (code, True)


def test_a_check_by_the_first_release_is_a_baseline(cli, tmp_path):
    ops = "decode,encode,rmsnorm,rotary,graph,vendor"
    options = "--device", "all", "--dtype", "int4", "--op", ops, "--output", tmp_path / "b.json"
    assert simulated("gfx942", "check", *options, HIPSIM_DEVICES="gfx942,gfx942").code == 0
    run = cli("compare", DATA / "reports" / "schema-1-check.json", tmp_path / "b.json")
    assert (run.code, "No regressions (18 same" in run.out) == (0, True)


def test_the_recipe_catches_a_slight_fault_and_a_gpu_that_has_gone(tmp_path):
    section = (ROOT / "docs" / "ci.md").read_text().partition("## After a change of driver")[2]
    before, after = re.findall(r"```sh\n(.*?)```", section, re.S)[:2]

    def follow(recipe, product=ROOT, devices="gfx942,gfx942"):
        # Only one quick operator, as the whole suite takes minutes on the simulator.
        function = f"""dtypesweep() {{
            [ "$1" = check ] && set -- "$@" --op rotary --iterations 1
            "{sys.executable}" -P -m dtypesweep "$@"
        }}; """
        settings = {"PYTHONPATH": str(product), "CUDA_VISIBLE_DEVICES": ""}
        variables = environment("gfx942", HIPSIM_DEVICES=devices, **settings)
        script = ["bash", "-c", function + recipe]
        return subprocess.run(script, env=variables, cwd=tmp_path, capture_output=True, text=True)

    assert (follow(before).returncode, follow(after).returncode) == (0, 0)
    gone = follow(after, devices="gfx942")
    assert (gone.returncode, "rocm:1     MISSING" in gone.stdout) == (1, True)
    assert ElementTree.parse(tmp_path / "compare.xml").getroot().get("failures") == "1"
    assert follow(after, devices="none").returncode == 3

    change = "column) = value;", "column) = 1.001f * value;"
    faulty = with_a_changed_kernel(tmp_path / "faulty", "rotary.hip", *change)
    assert follow(after, faulty).returncode == 1
    rows = json.loads((tmp_path / "after.json").read_text())["results"]
    assert {row["status"] for row in rows} == {"fail"}
    assert len(list((tmp_path / "failures").iterdir())) == len(rows)
