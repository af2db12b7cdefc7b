"""llama.cpp's answers to what is asked of a runtime."""

import mimetypes
import os
from pathlib import Path

from dtypesweep.arguments import option
from dtypesweep.checkpoints.tokenizer import Tokenizer
from dtypesweep.errors import InputError
from dtypesweep.files import reading
from dtypesweep.formats.activations import LARGEST_FLOAT16
from dtypesweep.formats.registry import DType
from dtypesweep.formats.storage import Storage
from dtypesweep.runtimes import LLAMA_CPP
from dtypesweep.runtimes.base import Runtime, SavedModel
from dtypesweep.runtimes.llama_cpp import activations
from dtypesweep.runtimes.llama_cpp.blocks import GGML_NAMES, ggml_block
from dtypesweep.runtimes.llama_cpp.provenance import require_same_model
from dtypesweep.runtimes.llama_cpp.reader import read_gguf
from dtypesweep.runtimes.llama_cpp.writer import GgufWriter
from dtypesweep.spec.master import Master

_OTHER_ENDINGS = ".safetensors .pt .pth .ckpt .npz .npy .onnx .model .jinja .jsonl"


class LlamaCpp(Runtime):
    name = LLAMA_CPP
    # A mix leaves out mxfp4, which iq4_xs beats at the same size.
    mixed_dtypes = tuple(name for name in GGML_NAMES if name != "mxfp4")
    largest_cached = LARGEST_FLOAT16
    input_format = staticmethod(activations.input_format)
    input_formats = staticmethod(activations.input_formats)
    writer = GgufWriter
    read_back = staticmethod(read_gguf)

    def require_dtype(self, dtype: DType) -> None:
        if dtype.name == "nvfp4":
            raise InputError(
                "nvfp4 is a ggml type, but it needs a second scale for each matrix, which "
                "llama.cpp does not apply to an embedding, nor to every projection. Try mxfp4 or "
                "iq4_xs"
            )
        if dtype.name not in GGML_NAMES:
            raise InputError(f"GGUF cannot hold {dtype.name}. It can hold {', '.join(GGML_NAMES)}")

    def storage_for(self, storage: Storage, columns: int) -> Storage:
        """Falls back for mxfp4 too, whose last block may be short in a sweep but not in a file."""
        storage = storage.for_columns(columns)
        is_whole = columns % ggml_block(GGML_NAMES[storage.dtype.name]) == 0
        return storage if is_whole else Storage.of(storage.dtype.fallback)

    def require_destination(self, path: Path) -> None:
        save = option("save")
        if os.path.exists(path):
            if not (os.path.isfile(path) and os.access(path, os.W_OK)):
                raise InputError(f"{save}: {path} is read-only, or not a plain file")
            with reading(path), path.open("rb") as file:
                if file.read(4) not in (b"", b"GGUF"):
                    raise InputError(f"{save} would overwrite {path}, which is not a GGUF file")
        # Other programs go by the ending, and would take the file for what it is not.
        if path.suffix.lower() in (*_OTHER_ENDINGS.split(), *mimetypes.MimeTypes().types_map[True]):
            raise InputError(
                f"{save} writes GGUF, and {path} is named as another kind of file: "
                f"name it {path.with_suffix('.gguf')}"
            )

    def read(self, path: Path, master: Master, tokenizer: Tokenizer | None) -> SavedModel:
        require_same_model(file := read_gguf(path, master), master, tokenizer)
        return file


RUNTIME = LlamaCpp()
