"""`quantize --runtime vllm`, and `--quantized`, with no other program."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from dtypesweep import InputError, quantize, sweep
from dtypesweep.checkpoints.safetensors_file import read_safetensors
from dtypesweep.commands.quantize.quantizer import Quantizer
from dtypesweep.formats.codec import decode
from dtypesweep.runtimes import find_runtime
from dtypesweep.runtimes.vllm.writer import FolderWriter
from dtypesweep.spec.blocks import Mamba, Mlp
from tests.helpers import (
    CHECKPOINTS,
    DATA,
    MAMBA,
    MAMBA2_256,
    QUICK,
    TEXT,
    edit_json,
    edit_tensors,
    nest_text_model,
    python,
)
from tests.hybrids import ATTENTION, HYBRIDS, add_draft, save_hybrid, save_random

pytestmark = [
    pytest.mark.usefixtures("brief_calibration"),
    pytest.mark.filterwarnings("ignore:the master is no better than chance"),
]

SCORED = {"text": TEXT, "max_tokens": 128, "backend": "cpu"}
VLLM = "quantize", "--runtime", "vllm", *QUICK


def save(model, folder, **options):
    return quantize(model, folder, runtime="vllm", **{"fit": "absmax"} | SCORED | options)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_hybrid("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def saved(llama, tmp_path_factory):
    save(llama, folder := tmp_path_factory.mktemp("saved") / "q", dtype="uint4")
    return folder


@pytest.mark.parametrize(
    "options",
    [
        *({"dtype": name} for name in ("int4", "uint4", "int8", "fp8e4m3", "mxfp4", "nvfp4")),
        {"dtype": "int8", "activations": "int8"},
        {"dtype": "uint4", "fit": "gptq"},
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["granite-experts", "qwen-next"])
def test_the_folder_holds_exactly_what_was_rounded(monkeypatch, tmp_path, name, options):
    rounded, write = {}, FolderWriter.write

    def spying(self, path, storages, encode):
        def noting(tensors, storage):
            matrices = encode(tensors, storage)
            rounded.update({t.name: decode(m) for t, m in zip(tensors, matrices, strict=True)})
            return matrices

        rounded["master"] = self.master
        return write(self, path, storages, noting)

    monkeypatch.setattr(FolderWriter, "write", spying)
    report = save(save_hybrid(name, tmp_path / "m"), tmp_path / "q", **options)
    assert (report.ok, report.file_bytes) == (
        True,
        sum(map(len, contents(tmp_path / "q").values())),
    )
    master = rounded.pop("master")
    found = find_runtime("vllm").read(report.path, master, None).decoded
    for matrix, tensor in master.tensors.items():
        # nvfp4's second scale divides there, and multiplies here.
        slack = 3e-7 * (options["dtype"] == "nvfp4")
        expected = rounded.get(matrix, tensor.read())
        np.testing.assert_allclose(found.tensors[matrix].read(), expected, slack, err_msg=matrix)
    assert report.results[0].weight_bytes == sum(report.plan_bytes.values())
    is_w8a8 = options["dtype"] == "fp8e4m3" or "activations" in options
    assert report.results[0].activations == (options["dtype"] if is_w8a8 else "float32")


def test_gptq_beats_rounding_to_nearest_and_a_mix_beats_the_line(backend, tmp_path):
    def run(**options):
        return save(
            MAMBA2_256,
            tmp_path / "q",
            **{"fit": "gptq", "max_tokens": 1024, "backend": backend} | options,
        )

    nearest, int4, int8 = run(dtype="int4", fit="absmax"), run(dtype="int4"), run(dtype="int8")
    mix = run(max_size="5bpw")
    kls = [report.results[0].kl for report in (nearest, int4, mix, int8)]
    share = (mix.file_bytes - int4.file_bytes) / (int8.file_bytes - int4.file_bytes)
    assert kls[1] < 0.75 * kls[0] and kls[2] < kls[1] + share * (kls[3] - kls[1])
    assert 4.8 < mix.budgeted_bits <= 5 and mix.file_bytes <= mix.budget["max_size"]
    assert {*mix.plan.values()} == {"int4", "int8", "bfloat16"}


def test_a_fused_module_has_one_nvfp4_scale(llama, tmp_path):
    save(llama, tmp_path / "q", dtype="nvfp4")
    tensors = read_safetensors(tmp_path / "q" / "model.safetensors")
    scales = {
        k.split(".")[-2]: t.stored().item()
        for k, t in tensors.items()
        if "layers.1" in k and "global" in k
    }
    assert scales["q_proj"] == scales["k_proj"] == scales["v_proj"] != scales["o_proj"]
    assert scales["gate_proj"] == scales["up_proj"] != scales["down_proj"]


@pytest.mark.parametrize(("stored", "served"), [("float16", "float16"), ("float32", "bfloat16")])
def test_scales_are_in_the_type_that_a_server_computes_in(llama, tmp_path, stored, served):
    edit_tensors(
        source := shutil.copytree(llama, tmp_path / "m"),
        lambda t: t.update({k: v.astype(stored) for k, v in t.items()}),
    )
    edit_json(
        source / "config.json",
        torch_dtype=stored,
        auto_map={"AutoModel": "absent.Model"},
        architectures=["LlamaForSequenceClassification"],
    )
    save(source, tmp_path / "q", dtype="int4")
    config = json.loads((tmp_path / "q" / "config.json").read_text())
    assert (config["dtype"], config["architectures"]) == (served, ["LlamaForCausalLM"])
    assert not config.keys() & {"torch_dtype", "auto_map"}
    types = {
        k.split(".", 3)[-1]: t.dtype
        for k, t in load_file(tmp_path / "q" / "model.safetensors").items()
    }
    assert types["mlp.up_proj.weight_scale"] == np.dtype(getattr(ml_dtypes, served, served))
    assert types["input_layernorm.weight"] == stored


def test_the_tokenizer_a_vision_tower_and_a_draft_are_carried_unchanged(tmp_path):
    def nest(tensors):
        nest_text_model(tensors)
        tensors["model.visual.patch.weight"] = np.arange(24, dtype="f2").reshape(2, 3, 4)

    edit_tensors(source := add_draft(save_hybrid("qwen", tmp_path / "m"), [1]), nest)
    inner = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": inner}))
    (source / "additional_chat_templates").mkdir()
    texts = {"chat_template.jinja": "{{ 1 }}", "additional_chat_templates/tools.jinja": "{{ 2 }}"}
    texts |= {"generation_config.json": "{}", "preprocessor_config.json": "{}", "LICENSE": "Free"}
    for name, text in (texts | {"README.md": "Not of the folder"}).items():
        (source / name).write_text(text)
    with pytest.warns(match="vision tower"):
        report = save(source, folder := tmp_path / "q", dtype="int8")
    files = contents(folder)
    assert files.keys() == {
        *texts,
        "config.json",
        "tokenizer.json",
        "model.safetensors",
        "dtypesweep.json",
    }
    assert all(files[name] == text.encode() for name, text in texts.items())
    before, after = (load_file(each / "model.safetensors") for each in (source, folder))
    carried = [name for name in before if "visual" in name or "mtp" in name]
    assert all(
        after[k].tobytes() == before[k].tobytes() and after[k].shape == before[k].shape
        for k in carried
    )
    assert report.draft_bytes == sum(before[name].nbytes for name in carried if "mtp" in name)
    assert "model.language_model.layers.0.mlp.up_proj.weight_packed" in after
    with pytest.warns(match="vision tower"):
        save(source, folder, dtype="int8", mtp=False)
    assert not any("mtp" in name for name in load_file(folder / "model.safetensors"))


def test_a_ladder_is_a_folder_of_folders_each_within_its_budget(cli, monkeypatch, llama, tmp_path):
    monkeypatch.setattr("dtypesweep.runtimes.vllm.shards.SHARD_BYTES", 70_000)
    options = "--model", llama, "--save", tmp_path, "--format", "json"
    report = cli(*VLLM, *options, "--max-size", "270kB,7bpw").json
    for file in report["files"]:
        folder = contents(tmp_path / file["path"])
        assert (
            0.9 * file["budget"]["max_size"]
            < sum(map(len, folder.values()))
            <= file["budget"]["max_size"]
        )
        shards = json.loads(folder["model.safetensors.index.json"])["weight_map"]
        assert {*shards.values()} == {name for name in folder if name.startswith("model-")}
        assert file["run_command"] == ["vllm", "serve", file["path"]]
    page = (tmp_path / "README.md").read_text()
    assert all(
        words in page for words in ('"compressed-tensors"', "--runtime vllm", "vLLM on ROCm: loads")
    )
    assert str(tmp_path) not in page
    too_small = cli(*VLLM, *options, "--max-size", "4bpw,5bpw")
    assert (too_small.code, too_small.json["nearest_budget"]["max_size"] > 0) == (1, True)


def test_the_smallest_folder_within_a_kl(llama, tmp_path):
    loose, tight = (save(llama, tmp_path / str(kl), max_kl=kl) for kl in (0.05, 0.005))
    assert loose.file_bytes < tight.file_bytes
    assert (loose.results[0].kl <= 0.05, tight.results[0].kl <= 0.005) == (True, True)


@pytest.mark.parametrize("exists", [False, True])
def test_a_run_that_is_stopped_leaves_no_checkpoint_and_goes_on(
    monkeypatch, llama, tmp_path, exists
):
    def stop(*_):
        raise KeyboardInterrupt

    options, folder = {"max_size": "6bpw", "fit": "gptq"}, tmp_path / "q"
    save(llama, tmp_path / "whole", **options)
    if exists:
        folder.mkdir()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Quantizer, "measure", stop)
        save(llama, folder, **options)
    assert not (folder / "config.json").exists()
    monkeypatch.setattr("dtypesweep.rounding.batches.round_best_of", None)
    save(llama, folder, **options)
    assert contents(folder) == contents(tmp_path / "whole")
    assert {path.name for path in tmp_path.iterdir()} == {"q", "whole"}


def test_only_our_own_files_are_ever_replaced(cli, llama, saved, tmp_path):
    options = *VLLM, "--model", llama, "--dtype", "int8", "--fit", "absmax", "--save"
    before, folder = contents(llama), shutil.copytree(saved, tmp_path / "q")
    cli(*options, llama).assert_refused("did not write")
    cli(*options, llama / "config.json").assert_refused("names a folder")
    cli(*options, tmp_path / "m.safetensors").assert_refused("names a folder")
    assert contents(llama) == before
    cli(*options, folder, "--output", folder / "config.json").assert_refused("within --save")
    (folder / "README.md").write_text("Mine")
    assert cli(*options, folder).code == 0
    assert (folder / "README.md").read_text() == "Mine"
    assert contents(folder)["config.json"] != contents(saved)["config.json"]
    edit_json(folder / "config.json", use_cache=False)
    cli(*options, folder).assert_refused("config.json is not as dtypesweep wrote it")
    plain = *VLLM, "--dtype", "bfloat16", "--save", tmp_path / "plain", "--model"
    assert cli(*plain, llama).code == 0
    cli(*plain, tmp_path / "plain").assert_refused("which this run reads")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--dtype", "q4_k"), "a dtype is one of"),
        (("--dtype", "int4", "--scale", "group:48"), "group:128, group:64"),
        (("--dtype", "fp8e4m3", "--scale", "group:32"), "cannot apply"),
        (("--dtype", "float16"), "name bfloat16"),
        (("--dtype", "int4", "--activations", "int8"), "cannot apply"),
        (("--dtype", "int4", "--activations", "llama.cpp"), "cannot apply"),
        (("--dtype", "int4", "--set", "k_proj=int8"), "one tensor in vllm"),
        (("--dtype", "int4", "--set", "lm_head=int8"), "stays in 16 bits"),
        (("--dtype", "int4", "--model", "mamba-130m"), "preset"),
        (("--dtype", "int4", "--model", CHECKPOINTS["mamba-original"]), "mamba_ssm's"),
        (("--dtype", "q8_0", "--runtime", "llama.cpp", "--scale", "group:32"), "cannot apply"),
        (("--dtype", "q8_0", "--runtime", "llama.cpp", "--activations", "int8"), "--runtime vllm"),
    ],
)
def test_what_no_server_runs_is_refused_before_any_work(
    cli, monkeypatch, llama, tmp_path, arguments, words
):
    monkeypatch.setattr("dtypesweep.backends.cpu.host.HostBackend.__init__", None)
    model = () if "--model" in arguments else ("--model", llama)
    runtime = () if "--runtime" in arguments else ("--runtime", "vllm")
    tokenizer = "--tokenizer", llama
    cli(
        "quantize", *runtime, *model, *tokenizer, *arguments, "--save", tmp_path / "q"
    ).assert_refused(words)
    assert [*tmp_path.iterdir()] == []


def test_shapes_that_no_kernel_takes_stay_in_16_bits_or_are_refused(tmp_path):
    layers = [[{"self_attn": ATTENTION}, {"mlp": Mlp(hidden=44)}]]
    report = save(
        save_random({"model_type": "llama"}, layers, tmp_path / "m"), tmp_path / "q", dtype="int4"
    )
    assert report.results[0].fallbacks == dict.fromkeys(
        ("gate_proj", "up_proj", "down_proj"), "bfloat16"
    )
    assert {*report.plan_scales.values()} == {"group:64"}
    narrow = save_random({"model_type": "llama"}, layers, tmp_path / "narrow", width=36)
    with pytest.raises(InputError, match="no linear would be quantised"):
        save(narrow, tmp_path / "q", dtype="int4")


@pytest.mark.parametrize(
    ("name", "dtype", "loading"),
    [
        ("granite", "int4", "vLLM on ROCm, vLLM on CUDA, transformers"),
        ("granite", "fp8e4m3", "vLLM on CUDA, SGLang on CUDA, transformers"),
        ("granite-experts", "int8", "vLLM on ROCm, vLLM on CUDA"),
        (
            "llama",
            "fp8e4m3",
            "vLLM on ROCm, vLLM on CUDA, SGLang on ROCm, SGLang on CUDA, transformers",
        ),
        ("falcon", "int8", "vLLM on ROCm, vLLM on CUDA, transformers"),
        ("nemotron-experts", "int4", "vLLM on ROCm, vLLM on CUDA, transformers"),
        ("qwen-next", "mxfp4", "vLLM on ROCm, vLLM on CUDA, transformers"),
        ("bamba", "int4", "transformers"),
    ],
)
def test_the_report_says_where_it_loads_and_why_not_elsewhere(tmp_path, name, dtype, loading):
    report = save(save_hybrid(name, tmp_path / "m"), tmp_path / "q", dtype=dtype)
    assert ", ".join(each.program for each in report.support if each.loads) == loading
    assert all(each.command if each.loads else each.note for each in report.support)
    assert report.run_command == next(each.command for each in report.support if each.loads)


def test_a_tied_mamba2_takes_one_size_of_group_and_is_not_for_sglang(tmp_path):
    report = save(CHECKPOINTS["mamba2"], tmp_path / "q", dtype="int4")
    assert ({*report.plan_scales.values()}, report.support[-1].loads) == ({"group:64"}, True)
    assert "tied head" in save(MAMBA2_256, tmp_path / "q", dtype="int4").support[3].note


def test_a_mix_that_no_server_loads_has_one_scheme_for_its_experts(tmp_path):
    config, layers = HYBRIDS["qwen-next"]
    model = save_random(config | {"tie_word_embeddings": True}, layers, tmp_path / "m")
    report = save(model, tmp_path / "q", max_size="8bpw")
    assert [each.program for each in report.support if each.loads] == ["transformers"]
    assert len({*report.plan.values()}) > 1
    assert len({dtype for k, dtype in report.plan.items() if ".experts." in k}) == 1


def test_a_mamba_is_quantised_only_where_its_one_server_has_a_kernel(tmp_path):
    """out_proj, of 64 by 192, has inputs in multiples of 64 and yet fills no tile."""
    layers = [[{"mixer": Mamba(inner=192, rank=4)}]] * 2
    config = {"model_type": "mamba"}
    report = save(save_random(config, layers, tmp_path / "m"), tmp_path / "q", max_size="11bpw")
    assert {dtype for k, dtype in report.plan.items() if "out_proj" in k} == {"bfloat16"}
    assert "sglang.launch_server" in report.run_command


def test_a_stray_text_config_does_not_make_a_model_multimodal(llama, saved, tmp_path):
    edit_json(shutil.copytree(llama, tmp_path / "m") / "config.json", text_config="none")
    save(tmp_path / "m", folder := tmp_path / "q", dtype="uint4")
    assert contents(folder)["model.safetensors"] == contents(saved)["model.safetensors"]
    assert json.loads(contents(folder)["config.json"])["architectures"] == ["LlamaForCausalLM"]


def test_a_folder_is_a_row_beside_the_dtypes(cli, llama, saved):
    options = "--model", llama, *QUICK, "--quantized", saved, "--format", "json"
    (row,) = cli(*options).json["results"]
    assert (row["dtype"], row["runtime"], row["status"]) == ("q", "vllm", "pass")
    run = cli(*options, "--dtype", "uint4", "--scale", "group:32")
    swept, same = run.json["results"]
    assert same == row and 0.3 < swept["kl"] / row["kl"] < 3
    cli(*options, "--output", saved / "config.json").assert_refused("overwrite")


def test_a_folder_of_the_first_release_has_the_kl_that_it_had():
    model, options = DATA / "gguf" / "nemotron", SCORED | {"max_tokens": 64, "tokenizer": MAMBA}
    (row,) = sweep(model=model, quantized=DATA / "served", **options).results
    assert (row.status, row.kl) == ("pass", pytest.approx(0.0122827, rel=1e-4))


def tensors(change):
    return lambda folder: edit_tensors(folder, change)


def config(change):
    def edit(folder):
        content = json.loads((folder / "config.json").read_text())
        change(content, content["quantization_config"])
        (folder / "config.json").write_text(json.dumps(content))

    return edit


UP = "model.layers.0.mlp.up_proj.weight"
STATIC = {"num_bits": 8, "type": "int", "strategy": "tensor", "dynamic": False, "symmetric": True}


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (tensors(lambda t: t.pop(f"{UP}_scale")), "lacks 'weight_scale'"),
        (tensors(lambda t: t.pop(f"{UP}_packed")), "up_proj"),
        (
            tensors(lambda t: t.update({f"{UP}_packed": t[f"{UP}_packed"][::-1].copy()})),
            "other values",
        ),
        (tensors(lambda t: t.update({f"{UP}_scale": t[f"{UP}_scale"][1:]})), "weight_scale is"),
        (tensors(lambda t: t[f"{UP}_scale"][-1:].fill(np.nan)), "NaN"),
        (tensors(lambda t: t["model.norm.weight"].fill(1)), "other values"),
        (config(lambda _, q: q["ignore"].append("re:.*up_proj")), "leaves it unquantised"),
        (
            config(lambda _, q: q["config_groups"]["group_0"]["weights"].update(num_bits=8)),
            "damaged",
        ),
        (
            config(lambda _, q: q["config_groups"]["group_0"]["weights"].update(group_size=64.0)),
            "damaged",
        ),
        (config(lambda _, q: q.update(sparsity_config={"format": "sparse-24-bitmask"})), "sparse"),
        (config(lambda _, q: q.update(config_groups=7)), "damaged"),
        (config(lambda _, q: q.update(quant_method="awq")), "'awq'"),
        (config(lambda _, q: q.update(transform_config={"a": 1})), "transform_config"),
        (config(lambda c, _: c.update(rope_theta=7)), "settings differ"),
        (
            config(lambda _, q: q["config_groups"]["group_0"].update(input_activations=STATIC)),
            "--activations float32",
        ),
        (
            lambda f: (f / "model.safetensors").write_bytes(contents(f)["model.safetensors"][:-9]),
            "truncated",
        ),
        (shutil.rmtree, "no such path"),
    ],
)
def test_a_damaged_or_different_folder_is_refused(cli, llama, saved, tmp_path, damage, words):
    damage(folder := shutil.copytree(saved, tmp_path / "q"))
    cli("--model", llama, *QUICK, "--quantized", folder).assert_refused(words)


@pytest.mark.parametrize("activations", ["fp8e4m3", "int8"])
def test_a_sweep_sets_w8a8_beside_w4a16(backend, activations):
    options = SCORED | {"model": MAMBA2_256, "scale": "channel", "backend": backend}
    w8a8, w4a16 = sweep([activations, "int4"], activations=activations, **options).results
    w8a16, int4 = sweep([activations, "int4"], **options).results
    assert (w8a8.status, w8a8.activations, w4a16.activations) == ("pass", activations, "float32")
    assert w8a16.kl < w8a8.kl < w4a16.kl == int4.kl
    with pytest.raises(InputError, match="cannot apply"):
        sweep("int4", activations=activations, **options)


def test_writing_needs_no_pytorch(llama, tmp_path):
    script = "import sys; sys.modules['torch'] = None; from dtypesweep.cli.main import main; main()"
    options = "--model", llama, "--dtype", "fp8e4m3", "--fit", "absmax", "--save", tmp_path / "q"
    assert python("-c", script, *VLLM, *options).code == 0
