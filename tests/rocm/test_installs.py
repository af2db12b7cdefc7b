"""ROCm as people really have it installed, and the known faults of its releases and chips."""

import shutil
from pathlib import Path

import pytest

from tests.helpers import CHECKPOINTS, command, python
from tests.hipsim.launcher import environment
from tests.rocm.running import on_rocm, simulated, with_a_changed_kernel

pytestmark = pytest.mark.toolchain


def test_only_versioned_libraries():
    rows = on_rocm("gfx942", "check", "--op", "rotary,vendor", HIPSIM_INSTALL="versioned")[
        "results"
    ]
    assert {row["status"] for row in rows} == {"pass"}


@pytest.mark.parametrize("variable", ["ROCM_PATH", "LD_LIBRARY_PATH"])
def test_the_newest_version_wins(tmp_path, variable):
    base, folder = environment("gfx942"), tmp_path / "lib"
    folder.mkdir()
    for name in "libamdhip64", "libhiprtc":
        (folder / f"{name}.so.10").symlink_to(Path(base["HIPSIM_BUILD"], "libhipsim.so"))
        for older in "9", "9.9.1", "11.debug":
            (folder / f"{name}.so.{older}").write_text("broken")
        (folder / f"{name}.so.12").symlink_to("removed")
    places = {
        "ROCM_PATH": tmp_path / "none",
        variable: tmp_path if variable == "ROCM_PATH" else folder,
    }
    row = command("doctor", "--format", "json", base=base, env=places).json["results"][0]
    assert (row["status"], row["library"]) == ("pass", str(folder / "libamdhip64.so.10"))


@pytest.mark.parametrize("error", ["UnboundLocalError", "FileNotFoundError", "ValueError"])
def test_a_rocm_sdk_without_its_libraries(tmp_path, error):
    folder = Path(environment("gfx942", HIPSIM_HIPBLASLT="0")["ROCM_PATH"], "lib")
    (tmp_path / "rocm_sdk.py").write_text(
        "def find_libraries(name):\n"
        f"    if name not in ('amdhip64', 'hiprtc'): raise {error}(name)\n"
        f"    return [f'{folder}/lib{{name}}.so']\n"
    )
    settings = {"PYTHONPATH": tmp_path, "HIPSIM_HIPBLASLT": 0}
    rows = on_rocm("gfx942", "check", "--op", "score,vendor", **settings)["results"]
    assert [row["status"] for row in rows] == ["pass"] * 3 + ["skip"]


def test_a_hipblaslt_that_crashes_costs_no_report():
    options = "--op", "score,vendor", "--format", "json"
    run = simulated("gfx942", "check", *options, HIPSIM_FAIL="hipblasLtCreate:1:-1")
    assert (run.code, run.json["complete"]) == (1, True)
    assert [row["status"] for row in run.json["results"]] == ["pass"] * 3 + ["error"]
    assert "died (Aborted) during `vendor" in run.json["results"][-1]["message"]


def test_a_lost_memset_and_a_small_device_do_not_fail_bench():
    model = "--model", CHECKPOINTS["mamba"], "--seq-len", 6, "--dtype", "int4"
    settings = {"HIPSIM_LOSE_MEMSETS": 1, "HIPSIM_MEMORY": 16 << 20}
    rows = on_rocm("gfx942", "bench", *model, **settings)["results"]
    assert [row["status"] for row in rows] == ["pass"] * 2


@pytest.mark.parametrize(("op", "warnings"), [("graph", 1), ("rotary", 0)])
def test_hip_7_2_gets_a_warning_where_graphs_are_used(op, warnings):
    report = on_rocm("gfx942", "check", "--op", op, HIPSIM_VERSION=70226015)
    assert ["corrupt graphs" in text for text in report["warnings"]] == [True] * warnings


def test_long_rows_hold_their_tolerance_when_the_cores_round_down(tmp_path):
    # float32 takes the most products, and so has the most roundings to add up.
    options = "--op", "linear", "--dtype", "float32", "--kernels", "matrix", "--iterations", 1
    rows = on_rocm("gfx1201", "check", *options, "--dtype", "uint4", HIPSIM_ROUND_DOWN=1)["results"]
    long_rows = [row for row in rows if row["name"].endswith(("=16384", "=32768"))]
    assert len(long_rows) == 5
    assert max(row["error"] for row in long_rows) < 2e-6

    unsigned = with_a_changed_kernel(tmp_path, "terms.h", "k_tile % 2 ? -1.0f : 1.0f", "1.0f")
    base = environment("gfx1201", HIPSIM_ROUND_DOWN="1")
    run = command("check", *options, base=base, cwd=unsigned)
    assert "FAIL gfx1201 linear float32 matrix tokens=17 rows=16 columns=32768" in run.out


DESCRIBE = """if True:
    from dtypesweep.backends.gpu.rocm import RocmDriver
    print(RocmDriver().device(0).processors, RocmDriver().compiler())"""


@pytest.mark.parametrize(
    ("arch", "mode", "processors"), [("gfx942", "1", 4), ("gfx1100", "1", 8), ("gfx1100", "0", 4)]
)
def test_rdna_reports_pairs_of_compute_units(arch, mode, processors):
    run = python("-c", DESCRIBE, base=environment(arch, GPU_ENABLE_WGP_MODE=mode))
    assert int(run.out.split()[0]) == processors


def test_a_new_comgr_is_a_new_compiler_to_the_cache(tmp_path):
    base = environment("gfx942")
    shutil.copytree(Path(base["ROCM_PATH"], "lib"), tmp_path / "lib")
    (tmp_path / "lib" / "libhiprtc.so").unlink()
    (tmp_path / "lib" / "libhiprtc.so").symlink_to("libamdhip64.so")
    keys = set()
    for content in "old", "newer":
        (tmp_path / "lib" / "libamd_comgr.so.3").write_text(content)
        keys.add(python("-c", DESCRIBE, base=base, env={"ROCM_PATH": tmp_path}).out)
    assert len(keys) == 2
