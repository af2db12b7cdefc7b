import io
import json
import pickle
import zipfile

import numpy as np
import pytest
from safetensors.numpy import load_file

from dtypesweep import InputError
from dtypesweep.checkpoints.load import load_master
from tests.helpers import CHECKPOINTS, MAMBA, QUICK, copy_checkpoint, edit_json, edit_tensors

MIXER = "backbone.layers.1.mixer."
INDEX = "model.safetensors.index.json"
SHARD = "model-00002-of-00002.safetensors"


def identity(path):
    return load_master(path).identity


def edit_archive(path, name, change):
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as old, zipfile.ZipFile(path, "w") as new:
        for entry in old.namelist():
            content = old.read(entry)
            new.writestr(entry, change(content) if entry.endswith(name) else content)


@pytest.fixture
def folder(tmp_path):
    return copy_checkpoint("mamba", tmp_path / "mödel [v2] dir")


@pytest.fixture
def refused(cli):
    return lambda path, *words: cli("--model", path, *QUICK).assert_refused(*words)


def test_every_way_of_naming_a_checkpoint(folder):
    original, sharded = CHECKPOINTS["mamba-original"], CHECKPOINTS["mamba2"]
    ways = folder, folder / "config.json", folder / "model.safetensors"
    assert {*map(identity, (*ways, original, original / "pytorch_model.bin"))} == {identity(MAMBA)}
    assert {*map(identity, (sharded / INDEX, sharded / SHARD))} == {identity(sharded)}


@pytest.mark.parametrize(
    ("name", "released"),
    [
        ("mamba", "mamba:e96e1239c5216590"),
        ("mamba-original", "mamba:e96e1239c5216590"),
        ("mamba2", "mamba2:6e2c7232d3aa37e7"),
        ("falcon-mamba", "falcon_mamba:1735878432fbf4d0"),
    ],
)
def test_identities_are_as_released(name, released):
    assert identity(CHECKPOINTS[name]) == released


def test_identity_follows_content(folder):
    edit_tensors(folder, lambda t: t[MIXER + "D"].__setitem__(5, 0))
    assert identity(folder) != identity(MAMBA)


def test_shapes_win_over_the_config(folder):
    edit_json(
        folder / "config.json", expand=16, num_hidden_layers=9, n_layer=3, time_step_rank="auto"
    )
    assert identity(folder) == identity(MAMBA)
    (folder / "config.json").write_text('{"d_model": 768, "n_layer": 2}')
    assert identity(folder) == identity(MAMBA)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_configs_as_people_save_them(folder, encoding):
    config = folder / "config.json"
    config.write_bytes(config.read_text().replace("\n", "\r\n").encode(encoding))
    assert identity(folder) == identity(MAMBA)


def test_a_head_is_tied_only_when_equal(folder):
    embedding = load_file(MAMBA / "model.safetensors")["backbone.embeddings.weight"]
    edit_tensors(folder, lambda t: t.update({"lm_head.weight": embedding}))
    assert identity(folder) == identity(MAMBA)
    edit_tensors(folder, lambda t: t["lm_head.weight"].__setitem__((-1, -1), 9))
    assert not load_master(folder).architecture.tied


def test_the_index_is_followed_and_other_files_are_ignored(tmp_path):
    folder = copy_checkpoint("mamba2", tmp_path / "m")
    (folder / "consolidated.safetensors").write_bytes(b"junk")
    assert identity(folder) == identity(CHECKPOINTS["mamba2"])


def test_an_original_mamba2_config(tmp_path):
    folder = copy_checkpoint("mamba2", tmp_path / "m")
    config = '{"d_model": 64, "attn_layer_idx": [], "attn_cfg": {}, "d_intermediate": 0, '
    mixer = '"ssm_cfg": {"layer": "Mamba2", "ngroups": 2, "dt_limit": [0, Infinity]}}'
    (folder / "config.json").write_text(config + mixer)
    assert identity(folder) == identity(CHECKPOINTS["mamba2"])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "llama"}, "llama"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rms_norm": False}, "rms_norm"),
        ({"attn_layer_idx": [1]}, "attn_layer_idx"),
        ({"d_intermediate": 64}, "d_intermediate"),
        ({"layer_norm_epsilon": "small"}, "layer_norm_epsilon"),
    ],
)
def test_configs_that_we_do_not_compute(folder, refused, changes, cause):
    edit_json(folder / "config.json", **changes)
    refused(folder, "config.json", cause)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: t[MIXER + "x_proj.weight"].__setitem__((3, 3), np.nan), "x_proj.weight' holds"),
        (lambda t: t[MIXER + "D"].__setitem__(0, -np.inf), "D' holds a NaN or infinite"),
        (lambda t: t.pop(MIXER + "D"), "has no tensor"),
        (lambda t: t.update({MIXER + "D": np.ones(3, "f4")}), "[3], not [256]"),
        (lambda t: t.update({MIXER + "D": np.ones(256, "i1")}), "I8"),
        (lambda t: t.update({MIXER + "mlp.weight": np.ones(3, "f4")}), "mlp.weight"),
    ],
)
def test_wrong_tensors_are_named(folder, refused, change, cause):
    edit_tensors(folder, change)
    refused(folder, cause)


@pytest.mark.parametrize("name", ["mamba", "mamba-original"])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content: content[: len(content) // 2], "truncated"),
        (lambda content: b"", "empty"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (lambda content: b"GGUF\3\0\0\0", "GGUF"),
    ],
)
def test_files_that_are_not_weights(tmp_path, refused, name, damage, cause):
    folder = copy_checkpoint(name, tmp_path / "m")
    weights = next(folder.glob("*model.*"))
    weights.write_bytes(damage(weights.read_bytes()))
    refused(folder, weights, cause)


def test_a_header_that_lies(folder, refused):
    weights = folder / "model.safetensors"
    content = weights.read_bytes()
    for lie in content.replace(b"[512,128]", b"[999,128]"), b"\xff" * 7 + content[7:]:
        weights.write_bytes(lie)
        refused(folder, weights, "header")


def test_missing_and_escaping_shards(tmp_path, refused):
    folder = copy_checkpoint("mamba2", tmp_path / "m")
    (folder / SHARD).rename(tmp_path / SHARD)
    refused(folder, SHARD, "missing")
    shards = json.loads((folder / INDEX).read_text())["weight_map"]
    for outside in f"../{SHARD}", str(tmp_path / SHARD):
        moved = {k: outside if v == SHARD else v for k, v in shards.items()}
        edit_json(folder / INDEX, weight_map=moved)
        refused(folder, INDEX, "outside")


def test_a_pickle_runs_no_code(tmp_path, refused):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    folder = copy_checkpoint("mamba-original", tmp_path / "m")
    edit_archive(folder / "pytorch_model.bin", "data.pkl", lambda _: pickle.dumps(Payload()))
    refused(folder, "pytorch_model.bin", "io.open")
    assert not (tmp_path / "ran").exists()


def test_a_storage_that_is_too_short(tmp_path, refused):
    folder = copy_checkpoint("mamba-original", tmp_path / "m")
    edit_archive(folder / "pytorch_model.bin", "data/0", lambda content: content[:64])
    refused(folder, "pytorch_model.bin", "holds 16 values")


def mutated(content, random, within):
    content = bytearray(content)
    for _ in range(random.integers(1, 4)):
        place = random.integers(min(within, len(content)))
        byte = random.choice(list(b'019-[]{}",\x00\xff')) if random.random() < 0.5 else None
        content[place] = random.integers(256) if byte is None else byte
    return bytes(content)


@pytest.mark.parametrize(
    ("name", "file", "entry"),
    [
        ("falcon-mamba", "model.safetensors", None),
        ("mamba2", "config.json", None),
        ("mamba2", INDEX, None),
        ("mamba-original", "pytorch_model.bin", None),
        ("mamba-original", "pytorch_model.bin", "data.pkl"),
    ],
)
def test_fuzzed_files_load_or_are_refused(tmp_path, name, file, entry):
    path, random = copy_checkpoint(name, tmp_path / "m") / file, np.random.default_rng(0)
    clean, refusals = path.read_bytes(), 0
    for _ in range(150):
        path.unlink()
        if entry:
            path.write_bytes(clean)
            edit_archive(path, entry, lambda content: mutated(content, random, len(content)))
        elif file.endswith(".bin"):  # a zip's directory is at its end
            path.write_bytes(mutated(clean[::-1], random, 2500)[::-1])
        else:
            path.write_bytes(mutated(clean, random, 2500))
        try:
            load_master(path.parent)
        except InputError:
            refusals += 1
    assert refusals > 30


def test_a_null_in_the_config_states_nothing(tmp_path):
    config = copy_checkpoint("mamba2", tmp_path / "m") / "config.json"
    edit_json(config, n_groups=None, hidden_act=None, quantization_config=None)
    assert identity(config) == identity(CHECKPOINTS["mamba2"])


@pytest.mark.parametrize("value", [-1, 10**400, 1.5, "x", [], [[]], {}, True, [2, 1]])
def test_any_config_value_loads_or_is_refused_by_name(tmp_path, value):
    config = copy_checkpoint("mamba2", tmp_path / "m") / "config.json"
    clean = json.loads(config.read_text())
    messages = []
    for key in clean:
        config.write_text(json.dumps(clean | {key: value}))
        try:
            load_master(config.parent, headers_only=True)
        except InputError as error:
            messages.append(str(error))
    assert messages
    assert all("config.json" in message for message in messages)


def test_a_header_whose_length_is_gzips_signature(tmp_path):
    path = copy_checkpoint("mamba", tmp_path / "m") / "model.safetensors"
    identity, content = load_master(path).identity, path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    path.write_bytes((0x8B1F).to_bytes(8, "little") + content[8:end].ljust(0x8B1F) + content[end:])
    assert load_master(path).identity == identity
