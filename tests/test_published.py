"""A published checkpoint, fetched by its hub id, against what transformers gives."""

import pytest

from dtypesweep import sweep
from tests.helpers import TEXT, expected

pytestmark = pytest.mark.hub


def test_smollm2():
    wanted = expected("smollm2-135m-instruct")
    options = {name: wanted[name] for name in ("seq_len", "max_tokens", "scale")}
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    for row in sweep([*wanted["rows"]], model=model, text=TEXT, backend="cpu", **options).results:
        figures = wanted["rows"][row.dtype]
        assert (row.status, row.perplexity) == (
            "pass",
            pytest.approx(figures["perplexity"], rel=1e-3),
        )
        # float16 holds these weights almost exactly, so its KL is only float32's own rounding.
        assert row.kl == pytest.approx(figures["kl"], rel=1e-2, abs=1e-10)
