"""How llama.cpp's CPU back end rounds a linear's inputs: `vec_dot_type`, in ggml-cpu.c."""

from collections.abc import Mapping

from dtypesweep.formats.activations import BFLOAT16, FLOAT16, Q8_0, Q8_1, Q8_K, ActivationFormat
from dtypesweep.formats.storage import Storage
from dtypesweep.runtimes.llama_cpp.blocks import GGML_NAMES, ggml_block
from dtypesweep.spec.master import Master

_K_QUANTS = "Q2_K Q3_K Q4_K Q5_K Q6_K TQ1_0 TQ2_0"
_IQ_QUANTS = "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S IQ4_XS"
# By the type of the matrix. Build 8646 rounds F16's inputs, and current builds leave them alone.
INPUT_FORMATS: dict[str, ActivationFormat | None] = {
    "F32": None,
    "F16": FLOAT16,
    "BF16": BFLOAT16,
    **dict.fromkeys(("Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "MXFP4", "NVFP4"), Q8_0),
    **dict.fromkeys(("Q4_1", "Q5_1"), Q8_1),
    **dict.fromkeys(f"{_K_QUANTS} {_IQ_QUANTS}".split(), Q8_K),
}
# nvfp4 is not written, but it can be swept as llama.cpp would run it.
_TYPES = GGML_NAMES | {"nvfp4": "NVFP4"}


def input_format(storage: Storage) -> ActivationFormat | None:
    return INPUT_FORMATS[_TYPES[storage.dtype.name]]


def input_formats(
    master: Master, storages: Mapping[str, Storage]
) -> dict[str, ActivationFormat] | None:
    """Gives None for a model that has a matrix which is not of one of ggml's types."""
    formats = {}
    for name in master.matrices:
        kind = _TYPES.get(storages[name].dtype.name)
        if kind is None or master.tensors[name].shape[1] % ggml_block(kind):
            return None
        if rounding := INPUT_FORMATS[kind]:
            formats[name] = rounding
    return formats
