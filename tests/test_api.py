import numpy as np
import pytest

import dtypesweep
from dtypesweep import InputError, build_model, mount, sweep
from tests.helpers import MAMBA, TEXT


def test_mounted_models_refuse_bad_input_and_late_use():
    with mount(build_model(MAMBA, "fp16"), "cpu") as mounted:
        assert mounted.forward([[1, 2]]).shape == (1, 2, 512)
        for bad in [[512]], [[-1]], [1, 2], [[0.5]]:
            with pytest.raises(InputError):
                mounted.forward(bad)
    with pytest.raises(InputError, match="no longer mounted"):
        mounted.forward([[1]])


@pytest.mark.parametrize(
    "call",
    [
        lambda: sweep(model=MAMBA, text=TEXT, max_tokens=1e2),
        lambda: sweep([np.float16]),
        lambda: sweep(model=None),
        lambda: sweep(seed="1"),
        lambda: sweep(overrides="in_proj"),
        lambda: sweep(on_row=[]),
        lambda: mount("path"),
        lambda: build_model(dtype=np.float16),
    ],
)
def test_arguments_of_the_wrong_type_are_input_errors(call):
    with pytest.raises(InputError):
        call()


def test_the_public_api_is_whole():
    assert all(getattr(dtypesweep, name) for name in dtypesweep.__all__)
    with pytest.raises(AttributeError):
        dtypesweep.missing  # noqa: B018


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"text": TEXT}, "`text` needs a language model: name one with `model`"),
        ({"max_tokens": 5}, "`max_tokens` applies only with `text`"),
        ({"max_kl": 0.1}, "`max_kl` needs `text`"),
        ({"overrides": {"x": "int4"}}, "`overrides`: 'x' matches no matrix"),
        ({"backend": "cpu", "device": 0}, "`device` cannot apply to `backend='cpu'`"),
        ({"model": MAMBA, "d_model": 8}, "`d_model` applies only to `model='smoke'`"),
        ({"model": "mamba-130m", "text": TEXT}, "name one with `tokenizer`"),
    ],
)
def test_errors_name_the_python_arguments(cli, arguments, words):
    cli("--max-tokens", 5).assert_refused("--max-tokens applies only with --text")
    with pytest.raises(InputError) as refusal:
        sweep(**arguments)
    assert words in str(refusal.value)
    assert "--" not in str(refusal.value)
