"""When the CPU's kernels are compiled, and what happens when they cannot be."""

import importlib.util

import pytest

from dtypesweep import DtypesweepWarning, sweep
from dtypesweep.backends.cpu import compiler
from tests.helpers import MAMBA, MAMBA2_256, NO_GPUS, command

NORM = "check", "--op", "rmsnorm", "--kernels", "compiled"


@pytest.mark.parametrize("model", ["smoke", MAMBA])
def test_tiny_work_compiles_nothing(tmp_path, model):
    environment = NO_GPUS | {"DTYPESWEEP_CACHE": tmp_path, "PYTHONPROFILEIMPORTTIME": 1}
    run = command("--model", model, "--dtype", "int4", "--format", "json", env=environment)
    assert (run.json["kernels"], [*tmp_path.iterdir()]) == ("portable", [])
    assert ("cpu.backend" in run.err, "cpu.compiled" in run.err) == (True, False)


def test_larger_work_is_compiled_unless_told_not_to_be_and_the_digests_agree():
    reports = [
        sweep("q4_k,uint3", model=MAMBA2_256, backend="cpu", kernels=kernels)
        for kernels in (None, "portable")
    ]
    assert [report.kernels for report in reports] == ["compiled", "portable"]
    for ours, numpys in zip(*(report.results for report in reports), strict=True):
        assert (ours.status, ours.weights_digest) == ("pass", numpys.weights_digest)
        assert ours.kl == pytest.approx(numpys.kl, rel=1e-3)


def test_no_other_program_is_needed_and_a_damaged_or_unwritable_cache_is_only_slower(tmp_path):
    def passes(cache):
        return (
            command(
                *NORM, env={"DTYPESWEEP_CACHE": cache, "PATH": "", "HOME": tmp_path / "none"}
            ).code
            == 0
        )

    assert passes(tmp_path / "cache")
    entries = {path: path.read_bytes() for path in (tmp_path / "cache").iterdir()}
    for path, content in entries.items():
        path.write_bytes(content[:-4000] + bytes(4000))
    assert passes(tmp_path / "cache")
    assert len(entries) == 2 and all(path.read_bytes()[-4000:] != bytes(4000) for path in entries)
    assert passes(next(iter(entries)) / "inside a file")
    assert not (tmp_path / "none").exists()


def test_machines_that_share_a_cache_do_not_share_code(monkeypatch, tmp_path):
    monkeypatch.setenv("DTYPESWEEP_CACHE", str(tmp_path))
    target = "-target", "x86_64-linux-gnu"
    for features in "x86_64_v3", "x86_64_v3+avx512f", "x86_64_v3":
        compiler.build.__wrapped__(compiler.Variant("stream"), (*target, f"-mcpu={features}"))
    assert len([*tmp_path.iterdir()]) == 2


@pytest.fixture
def no_compiler(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: None if name == "ziglang" else find(name)
    )
    monkeypatch.setattr(compiler, "MACHINE", ("one that nothing was compiled for",))


def test_with_no_compiler_numpy_serves_and_says_so(no_compiler):
    with pytest.warns(DtypesweepWarning, match="ziglang"):
        report = sweep("int4", model=MAMBA2_256, backend="cpu", verify="off")
    assert (report.ok, report.kernels, len(report.warnings)) == (True, "portable", 1)


def test_with_no_compiler_asking_for_it_fails_and_check_still_covers_numpy(no_compiler, cli):
    run = cli("--kernels", "compiled")
    assert (run.code, "ziglang" in run.out + run.err) == (1, True)
    run = cli("check", "--backend", "cpu", "--op", "rotary", "--format", "json")
    assert [row["status"] for row in run.json["results"]] == ["pass"] * 6 + ["skip"] * 6
    assert "ziglang" in run.json["results"][-1]["message"]


@pytest.mark.parametrize("other", [("--backend", "cuda"), ("--device", 0), ("--require-gpu",)])
def test_compiled_kernels_are_not_a_gpus(cli, other):
    cli("--kernels", "compiled", *other).assert_refused("compiled", other[0])
