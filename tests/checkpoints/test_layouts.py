"""Checkpoints as people have them: the stored cases, and other layouts of the same kinds."""

import json
import os

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from dtypesweep import InputError, sweep
from dtypesweep.checkpoints.load import load_master
from dtypesweep.spec.blocks import Mamba2
from tests.helpers import CHECKPOINTS, DATA, MAMBA, QUICK, copy_checkpoint, edit_tensors
from tests.hybrids import SCAN, save_hybrid, save_random

CASES = sorted((DATA / "inputs").iterdir())


@pytest.mark.parametrize("folder", CASES, ids=lambda folder: folder.name)
def test_stored_cases(cli, monkeypatch, folder):
    case = json.loads((folder / "case.json").read_text())
    monkeypatch.chdir(folder)
    run, right = cli(*case["command"].split()[1:]), case["right"]
    assert run.code == right["exit"], run.err
    if "master_perplexity" in right:
        assert run.json["master_perplexity"] == pytest.approx(right["master_perplexity"], rel=1e-5)
    else:
        assert any(words in run.err.lower() for words in right["stderr_has_one_of"]), run.err


@pytest.fixture
def mamba2_with(tmp_path):
    """The Mamba-2 checkpoint (2 groups) under a config of the test's own."""
    folder = copy_checkpoint("mamba2", tmp_path / "m")

    def load(config):
        (folder / "config.json").write_text(json.dumps(config))
        return load_master(folder)

    return load


MAMBA2 = load_master(CHECKPOINTS["mamba2"], headers_only=True).architecture
STATES = MAMBA2.blocks(Mamba2)[0].states


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "mamba2", "ssm_cfg": {"layer": "Mamba2", "ngroups": 2}},
        {"model_type": "mamba2", "ssm_cfg": {"d_state": STATES}},
        {"n_groups": 2, "ssm_cfg": {"layer": "Mamba2"}},
        {"model_type": "mamba2", "state_size": STATES},
        {"model_type": "mamba", "dim": 64, "n_groups": 2},
        {"ssm_state_size": STATES, "a_key_of_another_library": [1, 2]},
        {"n_groups": 2, "state_size": STATES, "ssm_cfg": {"ngroups": 2}},
    ],
)
def test_groups_follow_from_whatever_is_stated(mamba2_with, config):
    master = mamba2_with(config)
    assert (master.architecture, master.warnings) == (MAMBA2, ())


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"n_groups": 2, "ssm_cfg": {"ngroups": 1}}, "n_groups = 2 and ssm_cfg.ngroups = 1"),
        ({"n_groups": 2, "state_size": 2 * STATES}, "cannot fit the tensors"),
        ({"n_groups": 2, "norm_eps": 1e-5, "layer_norm_epsilon": 1e-6}, "disagree"),
        ({"n_groups": 2, "dt_limit": [0, 1], "time_step_limit": [0, 2]}, "disagree"),
        ({"n_groups": 2, "D_has_hdim": True}, "D_has_hdim"),
        ({"n_groups": 2, "ssm_cfg": {"rmsnorm": False}}, "ssm_cfg.rmsnorm"),
        ({"n_groups": 2, "hidden_act": "gelu"}, "hidden_act"),
    ],
)
def test_keys_that_disagree_or_change_the_maths_are_refused(mamba2_with, config, words):
    with pytest.raises(InputError, match=words):
        mamba2_with(config)


@pytest.mark.parametrize("config", [{"model_type": "mamba2"}, {"ssm_cfg": {"layer": "Mamba2"}}])
def test_groups_are_never_assumed(mamba2_with, config):
    with pytest.raises(InputError, match="add n_groups"):
        mamba2_with(config)


@pytest.mark.parametrize(
    ("config", "groups"),
    [
        ({"ssm_cfg": {"layer": "Mamba2"}}, 1),
        ({"model_type": "mamba2", "fuse_norm": True}, 1),
        ({"model_type": "mamba2"}, 8),
    ],
)
def test_groups_default_as_in_the_library_that_wrote_the_config(tmp_path, config, groups):
    save_random(
        {"model_type": "mamba2"},
        [[{"mixer": Mamba2(inner=128, states=128, heads=8, groups=groups)}]],
        tmp_path,
    )
    (tmp_path / "config.json").write_text(json.dumps(config))
    master = load_master(tmp_path)
    assert (master.architecture.blocks(Mamba2)[0].groups, master.warnings) == (groups, ())


@pytest.mark.parametrize(
    ("config", "is_tied"),
    [
        ({"model_type": "mamba2"}, False),
        ({"dim": 64}, False),
        ({"ssm_cfg": {}}, True),
        ({"model_type": "mamba"}, True),
    ],
)
def test_a_head_may_be_absent_only_where_the_library_ties_it(cli, tmp_path, config, is_tied):
    save_random(
        {"model_type": "mamba2", "tie_word_embeddings": True}, [[{"mixer": SCAN}]], tmp_path
    )
    (tmp_path / "config.json").write_text(json.dumps(config | {"n_groups": 2}))
    run = cli("--model", tmp_path, "--dry-run")
    assert (run.code, "lm_head" in run.err) == ((0, False) if is_tied else (2, True))


@pytest.mark.parametrize(
    ("dialect", "obeyed"),
    [
        ({"model_type": "mamba2", "layer_norm_epsilon": 1e-5}, False),
        ({"model_type": "mamba2", "fuse_norm": True}, True),
        ({"ssm_cfg": {"layer": "Mamba2"}}, True),
    ],
)
def test_only_transformers_ignores_norm_before_gate(mamba2_with, dialect, obeyed):
    master = mamba2_with(dialect | {"n_groups": 2, "norm_before_gate": True})
    assert (master.architecture.blocks(Mamba2)[0].norm == "before_gate") is obeyed
    assert (master.identity != load_master(CHECKPOINTS["mamba2"]).identity) is obeyed


def test_the_named_config_is_the_one_that_is_read(tmp_path):
    folder = copy_checkpoint("mamba", tmp_path / "m")
    (folder / "other.json").write_text('{"model_type": "mamba", "layer_norm_epsilon": 0.25}')
    assert load_master(folder / "other.json").architecture.epsilon == 0.25
    with pytest.raises(InputError, match="neither a model's config"):
        load_master(folder / "tokenizer.json")


def test_several_files_of_weights_are_never_chosen_among(tmp_path):
    folder = copy_checkpoint("mamba", tmp_path / "m")
    weights = (folder / "model.safetensors").rename(folder / "step-1.safetensors")
    assert load_master(folder).identity == load_master(MAMBA).identity
    os.link(weights, folder / "step-2.safetensors")
    with pytest.raises(InputError, match=r"step-1.safetensors, step-2.safetensors\): name one"):
        load_master(folder)


def renamed(tmp_path, rename):
    folder = copy_checkpoint("mamba", tmp_path / "m")
    tensors = load_file(folder / "model.safetensors")
    save_file(
        {rename(name): array for name, array in tensors.items()}, folder / "model.safetensors"
    )
    return folder


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: f"module.{name}",
        lambda name: f"module._orig_mod.model.{name}",
        lambda name: f"base_model.model.{name}",
        lambda name: name.removeprefix("backbone."),
        lambda name: name.replace("backbone.", "model.").replace("embeddings", "embed_tokens"),
        lambda name: name.replace(".mixer", "._checkpoint_wrapped_module.mixer"),
    ],
)
def test_the_model_is_found_under_any_prefix(tmp_path, rename):
    assert load_master(renamed(tmp_path, rename)).identity == load_master(MAMBA).identity


def test_names_that_hold_no_model_are_shown(cli, tmp_path):
    folder = renamed(tmp_path, lambda name: name.replace("mixer", "ssm"))
    cli("--model", folder, *QUICK).assert_refused("no Mamba layer", "backbone.embeddings.weight")


def test_two_models_in_a_file_are_never_chosen_between(cli, tmp_path):
    folder = renamed(tmp_path, lambda name: f"student.{name}")
    edit_tensors(folder, lambda t: t.update({k.replace("student", "teacher"): t[k] for k in t}))
    cli("--model", folder, *QUICK).assert_refused("student", "teacher")


def without(ending):
    return lambda tensors: [tensors.pop(name) for name in [*tensors] if ending in name]


@pytest.mark.parametrize(
    ("config", "change", "words"),
    [
        ({"use_bias": True}, without("nothing"), "use_bias = True"),
        ({}, without("conv1d.bias"), "conv1d.bias"),
        (
            {"num_hidden_layers": 3},
            without("layers.2"),
            "num_hidden_layers = 3, but the weights have 2 layers",
        ),
        ({"n_layer": 3}, without("layers.2"), "n_layer = 3"),
    ],
)
def test_weights_that_the_config_calls_for_must_be_there(cli, tmp_path, config, change, words):
    edit_tensors(folder := copy_checkpoint("mamba", tmp_path / "m"), change)
    (folder / "config.json").write_text(json.dumps({"model_type": "mamba"} | config))
    cli("--model", folder, "--dry-run").assert_refused(words, "correct the config")


def test_a_head_under_a_prefix_of_its_own(tmp_path):
    identity = load_master(save_hybrid("llama", tmp_path)).identity
    edit_tensors(
        tmp_path, lambda t: t.update({"language_model.lm_head.weight": t.pop("lm_head.weight")})
    )
    assert load_master(tmp_path).identity == identity


@pytest.mark.parametrize(
    "change",
    [
        lambda t, name: t.update({name: t[name].astype("i1")}),
        lambda t, name: t.update({f"{name}_scale": np.ones((), "f4")}),
        lambda t, name: t.update({name.replace("weight", "qweight"): t.pop(name).view("i2")}),
    ],
)
def test_a_quantised_checkpoint_is_named_as_one(cli, tmp_path, change):
    folder = copy_checkpoint("mamba", tmp_path / "m")
    edit_tensors(folder, lambda tensors: change(tensors, "backbone.layers.0.mixer.in_proj.weight"))
    cli("--model", folder, "--dry-run").assert_refused("quantised already")


def rewrite(path):
    with path.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))


@pytest.mark.parametrize("name", ["mamba", "mamba-original"])
@pytest.mark.parametrize("change", [rewrite, lambda path: os.truncate(path, 1000)])
def test_a_checkpoint_that_changes_during_a_sweep_ends_it(tmp_path, name, change):
    folder = copy_checkpoint(name, tmp_path / "m")
    weights = next(folder.glob("*model.*"))
    report = sweep("int8,int4", model=folder, backend="cpu", on_row=lambda row: change(weights))
    assert [row.dtype for row in report.results] == ["int8"]
    assert not (report.ok or report.complete)
    assert report.error.startswith("The checkpoint changed")
