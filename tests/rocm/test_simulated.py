"""The unmodified product, through hip-python and hipRTC, on the simulator."""

import json

import pytest

from dtypesweep import sweep
from dtypesweep.spec.blocks import Experts, Mamba2, Routing
from tests.helpers import CHECKPOINTS, DATA, TEXT, WITHOUT_MATRIX_CORES, python
from tests.hipsim.launcher import ARCHES, CLANG_ARCHES, environment
from tests.hybrids import GRANITE, STACKED, granite, save_hybrid, save_random
from tests.rocm.running import on_rocm, simulated

pytestmark = pytest.mark.toolchain

# One dtype of each family on each target, and other members on the next.
DTYPES = {
    "gfx942": "int4,float16,fp8e4m3,nf4,uint64,binary,q4_k,iq3_s",
    "gfx950": "q6_k,q2_k,q4_1,bfloat16",
    "gfx1100": "uint3,complex128,mxfp4,nf4,ternary,binary,iq4_xs",
    "gfx1201": "uint4,bfloat16,fp6,nf4,int32,binary,nvfp4",
}


def pytest_generate_tests(metafunc):
    if "arch" in metafunc.fixturenames:
        arches = ARCHES if metafunc.config.getoption("everything") else DTYPES
        marks = {arch: [pytest.mark.current_llvm] * (arch in CLANG_ARCHES) for arch in arches}
        metafunc.parametrize("arch", [pytest.param(arch, marks=marks[arch]) for arch in arches])


@pytest.fixture
def dtypes(request, arch):
    return "all,extended,gguf,iq,nvfp4" if request.config.getoption("everything") else DTYPES[arch]


def test_check(arch, dtypes, tmp_path):
    # Repeats are slow on the simulator, so one target shows that they agree.
    options = "--dtype", dtypes, "--iterations", 2 if arch == "gfx942" else 1
    report = on_rocm(arch, "check", *options, HIPSIM_REPORT=tmp_path / "calls.json")
    rows, cores = report["results"], arch not in WITHOUT_MATRIX_CORES
    assert [row["status"] for row in rows] == [
        "pass" if cores or " matrix " not in row["name"] else "skip" for row in rows
    ]
    assert report["device"]["target"] == arch
    assert report["kernels"] == ("portable,matrix" if cores else "portable")
    assert report["device"]["wave"] == (64 if arch.startswith("gfx9") else 32)
    calls = json.loads((tmp_path / "calls.json").read_text())
    assert not any(calls["live"].values())
    assert {"linear_tiled", "linear_batch", "linear_vector", "sum_parts"} <= {*calls["kernels"]}
    assert ("linear_matrix" in calls["kernels"]) == cores
    assert (
        calls["calls"]["hipStreamBeginCapture"] == calls["calls"]["hipGraphExecKernelNodeSetParams"]
    )


def test_every_code_of_every_dtype_decodes():
    options = "--op", "decode", "--dtype", "all,extended,gguf,iq,nvfp4", "--iterations", 1
    rows = on_rocm("gfx942", "check", *options)["results"]
    assert [row["status"] for row in rows] == ["pass"] * 58


def test_gated_delta_net_passes_in_prefill_and_in_recorded_decoding():
    options = "--model", DATA / "logits" / "qwen3_5_moe", "--dtype", "int4", "--seq-len", 18
    rows = on_rocm("gfx942", *options)["results"]
    rows += on_rocm("gfx942", "bench", *options, "--repeats", 1, HIPSIM_MEMORY=1 << 25)["results"]
    assert [row["status"] for row in rows] == ["pass"] * 3


def test_a_calibrated_sweep():
    (row,) = on_rocm("gfx942", "--dtype", "q4_1", "--d-model", 32, "--fit", "gptq")["results"]
    (host,) = sweep("q4_1", d_model=32, fit="gptq", backend="cpu").results
    assert (row["status"], row["fallbacks"]) == ("pass", {})
    assert row["format_error"] == pytest.approx(host.format_error, rel=0.2)


def test_smoke_sweep(arch, dtypes, tmp_path, cli):
    report = on_rocm(arch, "--dtype", "all" if arch == "gfx942" else dtypes)
    assert report["kernels"] == ("portable" if arch in WITHOUT_MATRIX_CORES else "matrix")
    stored = json.loads((DATA / "reports" / "schema-1-smoke.json").read_text())
    report["results"] = [row for row in report["results"] if not row["extended"]]
    ran = {row["dtype"] for row in report["results"]}
    stored["results"] = [row for row in stored["results"] if row["dtype"] in ran]
    for name, content in ("a", stored), ("b", report):
        (tmp_path / name).write_text(json.dumps(content))
    assert cli("compare", tmp_path / "a", tmp_path / "b").code == 0


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_short_window_of_each_checkpoint(arch, name):
    dtype = DTYPES.get(arch, "fp4").split(",")[0]
    kernels = "matrix" if name == "mamba2" and arch not in WITHOUT_MATRIX_CORES else "portable"
    inputs = "--model", CHECKPOINTS[name], "--text", TEXT, "--max-tokens", 24
    (row,) = on_rocm(arch, *inputs, "--dtype", dtype, "--kernels", kernels)["results"]
    (host,) = sweep(dtype, model=CHECKPOINTS[name], text=TEXT, max_tokens=24, backend="cpu").results
    assert (row["status"], row["weights_digest"]) == ("pass", host.weights_digest)
    assert (row["perplexity"], row["kl"]) == pytest.approx((host.perplexity, host.kl), rel=1e-4)
    assert row["probes"] == pytest.approx(host.probes, abs=1e-5 * host.output_norm)


@pytest.mark.parametrize(
    ("target", "name"), [("gfx942", "falcon"), ("gfx942", "nemotron-latent"), ("gfx1100", "jamba")]
)
def test_a_hybrid_in_prefill_and_decode(tmp_path, target, name):
    model = save_hybrid(name, tmp_path)
    inputs = (
        "--model",
        model,
        "--seq-len",
        11,
        "--batch",
        2,
        "--dtype",
        DTYPES[target].split(",")[0],
    )
    (row,) = on_rocm(target, *inputs)["results"]
    (host,) = sweep(row["dtype"], model=model, seq_len=11, batch=2, backend="cpu").results
    assert (row["status"], row["weights_digest"]) == ("pass", host.weights_digest)
    assert row["probes"] == pytest.approx(host.probes, abs=1e-5 * host.output_norm)
    timed = on_rocm(target, "bench", *inputs)["results"]
    assert [(row["status"], row["seconds"]) for row in timed] == [("pass", None)] * 2


def test_the_state_in_a_short_window(cli):
    inputs = "state", "--model", CHECKPOINTS["mamba2"], "--text", TEXT, "--max-tokens", 24
    rows = on_rocm("gfx942", *inputs, "--dtype", "int4")["results"]
    host = cli(*inputs, "--dtype", "int4", "--backend", "cpu", "--format", "json").json["results"]
    assert [row["status"] for row in rows] == ["pass"] * 2
    assert [row["kl"] for row in rows] == pytest.approx([row["kl"] for row in host], rel=0.05)


def test_bench_verifies_but_shows_no_time():
    model = "--model", CHECKPOINTS["mamba"], "--seq-len", 12, "--dtype", "int4"
    report = on_rocm("gfx942", "bench", *model)
    assert [(row["status"], row["seconds"]) for row in report["results"]] == [("pass", None)] * 2
    assert report["bandwidth_gb_per_second"] is None


SCANS = {"scan": ("scan", "scan_chunks"), "delta": ("delta_rule", "delta_chunks")}


@pytest.mark.parametrize("op", SCANS)
@pytest.mark.parametrize("kernels", ["portable", "matrix"])
def test_bench_takes_either_of_each_scans_kernels(tmp_path, op, kernels):
    sizes, calls = ("--shape", "1x33x16", "--heads", 1), tmp_path / "calls.json"
    on_rocm("gfx942", "bench", "--op", op, *sizes, "--kernels", kernels, HIPSIM_REPORT=calls)
    kernel = SCANS[op][kernels == "matrix"]
    assert {*SCANS[op]} & {*json.loads(calls.read_text())["kernels"]} == {kernel}


def test_a_model_larger_than_the_device_streams():
    inputs = "--model", CHECKPOINTS["mamba"], "--seq-len", 2, "--dtype", "complex128"
    (row,) = on_rocm("gfx1100", *inputs, HIPSIM_MEMORY=3_000_000)["results"]
    assert row["model_bytes"] > 6_000_000
    full = simulated("gfx1100", *inputs, HIPSIM_MEMORY=500_000)
    assert (full.code, "SKIP" in full.out) == (1, False)
    assert "hipErrorOutOfMemory" in full.out


def test_scoring_needs_room_for_only_two_heads(tmp_path):
    width, vocabulary, layers = 128, 16387, [[{"mixer": Mamba2(inner=256, states=16, heads=2)}]]
    model = save_random({"model_type": "mamba2"}, layers, tmp_path, width, vocabulary)
    inputs = "--model", model, "--seq-len", 2, "--dtype", "float32,bfloat16"

    def figures(heads):
        report = on_rocm("gfx942", *inputs, HIPSIM_MEMORY=int(heads * 4 * width * vocabulary))
        return [(row["weights_digest"], row["kl"]) for row in report["results"]]

    assert figures(heads=2.3) == figures(heads=100)


def test_experts_go_together_if_they_fit_and_else_one_at_a_time(tmp_path):
    experts = Experts(expert=STACKED, routing=Routing(), router="router.layer", count=24)
    layers = granite({"block_sparse_moe": experts, "shared_mlp": STACKED})[:1]
    model = save_random(GRANITE | {"num_experts_per_tok": 2}, layers, tmp_path)
    inputs = "--model", model, "--seq-len", 9, "--dtype", "float64"
    rows, launched = [], []
    for memory in 1 << 30, 3_000_000:
        settings = {"HIPSIM_MEMORY": memory, "HIPSIM_REPORT": tmp_path / "calls.json"}
        rows += on_rocm("gfx942", *inputs, "--kernels", "portable", **settings)["results"]
        kernels = json.loads((tmp_path / "calls.json").read_text())["kernels"]
        launched.append({"add_experts", "add_rows"} & {*kernels})
    assert launched == [{"add_experts"}, {"add_rows"}]
    assert rows[0]["weights_digest"] == rows[1]["weights_digest"]
    assert rows[0]["probes"] == pytest.approx(rows[1]["probes"], abs=1e-5 * rows[1]["output_norm"])


def test_the_discrete_gpu_is_chosen_and_named():
    devices = {"HIPSIM_DEVICES": "gfx1201:integrated,gfx1100:discrete"}
    assert on_rocm("gfx1100", "--dtype", "int4", **devices)["device"]["index"] == 1
    assert on_rocm("gfx1100", "--dtype", "int4", "--device", 0, **devices)["device"]["integrated"]
    simulated("gfx1100", "--device", 2, **devices).assert_refused("--device 2", "1 (")
    rows = simulated("gfx1100", "doctor", "--format", "json", **devices).json["results"][:2]
    assert [(row["device"]["target"], row["status"]) for row in rows] == [
        ("gfx1201", "pass"),
        ("gfx1100", "pass"),
    ]
    assert rows[0]["library"].endswith("libamdhip64.so")


@pytest.mark.parametrize(("value", "words"), [("11.0.0", "=11.0.0 is set"), ("", "set and empty")])
def test_an_overridden_target_is_a_recorded_warning(value, words):
    options = "--dtype", "int4", "--format", "json"
    run = simulated("gfx1100", *options, HSA_OVERRIDE_GFX_VERSION=value)
    assert words in run.err
    assert words in run.json["warnings"][0]


def test_a_target_without_matrix_cores():
    simulated("gfx1030", "--kernels", "matrix").assert_refused("gfx1030 has no matrix cores")


def test_absent_hipblaslt_is_a_skip():
    (row,) = on_rocm("gfx942", "check", "--op", "vendor", HIPSIM_HIPBLASLT=0)["results"]
    assert (row["status"], row["message"]) == ("skip", "hipBLASLt: cannot load libhipblaslt.so")


def test_a_hipblaslt_without_kernels_for_the_chip_is_a_skip():
    invalid_value = "hipblasLtMatmulAlgoGetHeuristic:0:3"
    (row,) = on_rocm("gfx942", "check", "--op", "vendor", HIPSIM_FAIL=invalid_value)["results"]
    assert row["status"] == "skip"
    assert "HIPBLAS_STATUS_INVALID_VALUE" in row["message"]


def test_the_cache_never_changes_a_result(tmp_path):
    def results(cache):
        return on_rocm("gfx942", "--dtype", "float32", DTYPESWEEP_CACHE=cache)["results"]

    first = results(tmp_path)
    written = {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
    assert results(tmp_path) == first
    assert written == {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
    for path in written:
        path.write_bytes(path.read_bytes().replace(b"ELF", b"ORC"))
    assert results(tmp_path) == first
    assert results(next(iter(written)) / "not a folder") == first


def with_a_wild_stride(operator, *arguments, **settings):
    script = f"""if True:
        from dataclasses import replace
        from dtypesweep.backends.gpu.backend import GpuBackend as B
        right = B.{operator}
        B.{operator} = lambda b, x, *a, **k: right(b, replace(x, stride=1 << 28), *a, **k)
        import dtypesweep.__main__"""
    return python("-c", script, *arguments, base=environment("gfx942", **settings))


def test_doctor_names_the_fault_and_not_the_tidying_after_it():
    row = with_a_wild_stride("linear", "doctor", "--format", "json").json["results"][0]
    assert "hipErrorIllegalAddress" in row["message"]
    assert not any(word in row["message"] for word in ("Destroy", "Free", "Unload"))


def test_check_stops_at_a_fault_and_dumps_only_its_cause(tmp_path):
    options = "--op", "rotary,score", "--backend", "rocm", "--format", "json", "--dump", tmp_path
    run = with_a_wild_stride("rotary", "check", *options, HSA_OVERRIDE_GFX_VERSION="9.4.2")
    (row,) = run.json["results"]
    assert (run.code, row["status"], run.json["complete"]) == (1, "error", False)
    assert "hipErrorIllegalAddress" in row["message"]
    assert run.json["error"].startswith(f"stopped after `{row['name']}`")
    assert run.json["error"].endswith("checks not run: 8")
    (folder,) = tmp_path.iterdir()
    dumped = json.loads((folder / "case.json").read_text())
    assert dumped["case"]["op"] == "rotary"
    assert "=9.4.2 is set" in dumped["report"]["warnings"][0]
    assert "libhiprtc.so" in dumped["report"]["versions"]["hiprtc"]


def test_check_goes_on_after_an_error_that_the_device_survives():
    options = "--op", "rotary", "--backend", "rocm", "--format", "json"
    run = simulated("gfx942", "check", *options, HIPSIM_FAIL="hipModuleLaunchKernel:1")
    assert [row["status"] for row in run.json["results"]] == ["error"] + ["pass"] * 5


def test_each_failing_hip_call_is_a_clear_error_that_leaks_nothing():
    run = python("-m", "tests.rocm.inject", base=environment("gfx942"))
    assert run.code == 0, run.err
    assert {"hipMalloc", "hipFree", "hipGraphLaunch", "hipblasLtMatmul"} <= {*run.out.split()}


@pytest.mark.parametrize(
    "call",
    ["Version", "CreateProgram", "CompileProgram", "GetCodeSize", "GetCode", "DestroyProgram"],
)
def test_each_failing_hiprtc_call_is_a_clear_error(call, tmp_path):
    settings = {"HIPSIM_FAIL": f"hiprtc{call}:0", "DTYPESWEEP_CACHE": tmp_path}
    run = simulated("gfx942", "--dtype", "float32", **settings)
    assert run.code == 1
    assert f"hiprtc{call} failed" in run.out + run.err
    assert not any(word in run.out + run.err for word in ("SKIP", "Traceback", "PASS"))
