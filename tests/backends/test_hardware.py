"""What only a real GPU can show."""

import numpy as np
import pytest

from dtypesweep import decode, encode, sweep
from dtypesweep.backends.operators import Scan
from dtypesweep.backends.select import open_named
from dtypesweep.formats.storage import Storage
from dtypesweep.formats.stored_matrix import StoredMatrix
from dtypesweep.reference import operators as reference
from dtypesweep.spec.drawn import seeded_matrix
from dtypesweep.verify.verifier import Verifier

pytestmark = pytest.mark.gpu


@pytest.fixture
def roomy(gpu):
    with open_named(gpu) as backend:
        if backend.runtime.driver.free_bytes() < 40e9:
            pytest.skip("needs 40 GB of device memory")
        yield backend


def test_activations_of_more_than_2_to_the_31_elements(roomy):
    tokens, width, last = 2**19 + 64, 4096, slice(-64, None)
    random = np.random.default_rng(0)
    table, mixer = (random.standard_normal((n, width), np.float32) for n in (64, 24))
    ids = roomy.upload(np.arange(tokens, dtype=np.int32)[:, None] % 61)
    x, y = roomy.empty(tokens, width), roomy.empty(tokens, 24)
    roomy.embed(roomy.load(encode(table, "float32")), ids, x)
    roomy.rmsnorm(x, None, x, 1e-5)
    normed = reference.rmsnorm(table[np.arange(tokens)[last] % 61], None, 1e-5)
    assert reference.relative_error(roomy.read(x[last, :]), normed) < 1e-5
    weights = encode(mixer, "uint4")
    for kernels in roomy.kernel_sets:
        roomy.zero(y)
        roomy.with_kernels(kernels).linear(x, roomy.load(weights), y)
        product = reference.linear(normed, decode(weights))
        assert reference.relative_error(roomy.read(y[last, :]), product) < 1e-5


def test_conv_and_scan_past_2_to_the_31_elements(roomy):
    sequences, length, width = 8200, 64, 4096
    random = np.random.default_rng(0)

    def normal(*shape):
        return random.standard_normal(shape, np.float32)

    x, u, y = (roomy.empty(sequences * length, width) for _ in range(3))
    ids = roomy.upload(np.arange(sequences * length, dtype=np.int32)[:, None] % 61)
    roomy.embed(roomy.load(encode(normal(64, width), "float32")), ids, x)
    past, state = roomy.empty(sequences * 3, width), roomy.empty(sequences * width, 2)
    roomy.zero(past)
    roomy.zero(state)
    verifier = Verifier(roomy)
    verifier.operators.conv(x, roomy.upload(normal(width, 4)), None, past, u, sequences)
    verifier.operators.scan(
        Scan(u, x, roomy.upload(normal(width, 2)), x[:, :2], x[:, 2:4], state), y
    )
    assert verifier.verdict.failure is None
    assert verifier.verdict.error > 0


def test_a_matrix_of_more_than_2_to_the_31_weights(roomy):
    source, storage = seeded_matrix(2**19 + 9, 4096, 0), Storage.of("int8", "group:128")
    matrix = roomy.pack(source, storage)
    for kernels in roomy.kernel_sets:
        verifier = Verifier(roomy.with_kernels(kernels), lambda _: StoredMatrix(source, storage))
        for tokens in 1, 33:
            x = roomy.upload(np.random.default_rng(0).standard_normal((tokens, 4096), np.float32))
            verifier.operators.linear(x, matrix, roomy.empty(tokens, source.shape[0]))
        assert verifier.verdict.failure is None
        assert verifier.verdict.error > 0


def test_a_preset_is_the_same_as_on_the_cpu(gpu):
    there, here = (
        sweep("uint3,mxfp4", model="mamba-130m", seq_len=16, backend=backend).results
        for backend in (gpu, "cpu")
    )
    for ours, theirs in zip(here, there, strict=True):
        assert (theirs.status, theirs.weights_digest) == ("pass", ours.weights_digest)
        assert theirs.probes == pytest.approx(ours.probes, abs=1e-4 * ours.output_norm)
