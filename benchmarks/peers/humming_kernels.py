"""Humming's linear. It takes float16 activations, and their rounding counts towards its error."""

import copy

import torch
from humming.layer import HummingLayer
from humming.schema.humming import HummingWeightSchema
from humming.tune import get_heuristics_config

from peers.measuring import Run, measure, normal

# Up to here it is quicker when it overlaps the kernel before, as ours always does.
_OVERLAPPED_TOKENS = 48


def linear(bits: int, tokens: int, rows: int, columns: int) -> tuple[float, float]:
    config = {"dtype": f"int{bits}", "group_size": 128}
    layer = HummingLayer(rows, columns, weight_config=config, torch_dtype=torch.float16).cuda()
    master = (normal(rows, columns) * columns**-0.5).half()
    stored = HummingWeightSchema.quant_tensor(master, layer.weight_schema, torch.float16)
    x = normal(tokens, columns)
    expected = x.double() @ layer.weight_schema.dequant_tensors(stored).double().T
    layer.load_from_tensors(stored)
    layer.transform()
    tuning = dict(get_heuristics_config(layer.humming_config, shape_m=tokens))
    if tokens <= _OVERLAPPED_TOKENS:
        tuning["use_pdl"] = True
    inputs, out = x.half(), torch.empty(tokens, rows, device="cuda", dtype=torch.float16)

    def make_run() -> Run:
        own = copy.copy(layer)
        own._parameters = copy.deepcopy(layer._parameters)
        return lambda: own(inputs, outputs=out, tuning_config=tuning)

    return measure(make_run, rows * columns * bits // 8 + inputs.nbytes + out.nbytes, expected)
