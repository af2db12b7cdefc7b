"""Times llama.cpp's decoding in each type, as a multiple of Q4_K's, for the mix to weigh.

The model is a random Llama of 111 M weights. Types take turns, and each keeps its best.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import gguf
import numpy as np

from dtypesweep import encode
from dtypesweep.parallel import core_count
from dtypesweep.runtimes.llama_cpp.blocks import GGML_NAMES, ggml_bytes

WIDTH, HIDDEN, DEPTH, VOCABULARY = 1024, 3072, 8, 2048
SHAPES = {f"attn_{name}": (WIDTH, WIDTH) for name in ("q", "k", "v", "output")}
SHAPES |= {"ffn_gate": (HIDDEN, WIDTH), "ffn_up": (HIDDEN, WIDTH), "ffn_down": (WIDTH, HIDDEN)}
TILE_ROWS, TURNS = 64, 7


def write(path: Path, dtype: str) -> None:
    weights = np.random.default_rng(0).standard_normal((TILE_ROWS, WIDTH)) / WIDTH**0.5
    tile = ggml_bytes(encode(weights, dtype)).view(np.uint8).reshape(TILE_ROWS, -1)
    writer = gguf.GGUFWriter(path, "llama")
    sizes = {"block_count": DEPTH, "embedding_length": WIDTH, "feed_forward_length": HIDDEN}
    sizes |= {"attention.head_count": 8, "context_length": 4096, "vocab_size": VOCABULARY}
    for key, size in sizes.items():
        writer.add_uint32(f"llama.{key}", size)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("none")
    matrices = {f"blk.{i}.{name}": shape for i in range(DEPTH) for name, shape in SHAPES.items()}
    for name, (rows, columns) in (matrices | {"token_embd": (VOCABULARY, WIDTH)}).items():
        tiled = np.tile(tile, (rows // TILE_ROWS, columns // WIDTH))
        kind = gguf.GGMLQuantizationType[GGML_NAMES[dtype]]
        writer.add_tensor(f"{name}.weight", tiled, raw_dtype=kind)
    for name in "output", *(f"blk.{i}.{part}" for i in range(DEPTH) for part in ("attn", "ffn")):
        writer.add_tensor(f"{name}_norm.weight", np.ones(WIDTH, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_bench", help="the path of llama-bench")
    program, speeds = parser.parse_args().llama_bench, dict.fromkeys(GGML_NAMES, 0.0)
    with tempfile.TemporaryDirectory() as folder:
        for dtype in speeds:
            write(Path(folder, dtype), dtype)
        for dtype in [*speeds] * TURNS:
            how = "-t", core_count(), "-p", 0, "-n", 16, "-r", 2, "-o", "json"
            command = [*map(str, (program, "-m", Path(folder, dtype), *how))]
            (row,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
            speeds[dtype] = max(speeds[dtype], *row["samples_ts"])
    for dtype, speed in speeds.items():
        print(f"{dtype:10}{speeds['q4_k'] / speed:.1f}")


if __name__ == "__main__":
    main()
