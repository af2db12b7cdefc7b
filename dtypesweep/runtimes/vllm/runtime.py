"""vLLM's answers to what is asked of a runtime."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from dtypesweep.arguments import option
from dtypesweep.checkpoints.load import find_checkpoint
from dtypesweep.checkpoints.locate import locate
from dtypesweep.checkpoints.tokenizer import Tokenizer
from dtypesweep.errors import InputError, warn
from dtypesweep.formats.activations import ACTIVATION_FORMATS, FP8, INT8, ActivationFormat
from dtypesweep.formats.registry import DType
from dtypesweep.runtimes import FLOAT32, VLLM, likeness
from dtypesweep.runtimes.base import Runtime, SavedModel, Storages
from dtypesweep.runtimes.vllm import folder, modules, schemes
from dtypesweep.runtimes.vllm.reader import FolderModel, read_folder
from dtypesweep.runtimes.vllm.writer import FolderWriter
from dtypesweep.spec.master import Master


def _require_same_model(saved: FolderModel, master: Master) -> None:
    theirs, ours = saved.decoded.architecture, master.architecture
    if replace(theirs, tied=ours.tied) != ours:
        raise likeness.other_model(saved.path, master, "its sizes or its config's settings differ")
    for name in likeness.unlike_tensors(saved, master, saved.quantised):
        smoothed = ", as they are after AWQ or SmoothQuant too" * ("norm" in name)
        raise likeness.other_model(saved.path, master, f"its {name} has other values{smoothed}")


class Vllm(Runtime):
    name = VLLM
    hub_tag = "compressed-tensors"
    saves_folder = True
    writer = FolderWriter

    def require_dtype(self, dtype: DType) -> None:
        if dtype.name not in schemes.DTYPES:
            raise InputError(
                f"for vllm, a dtype is one of {', '.join(schemes.DTYPES)}, not {dtype.name}"
            )

    def activations_for(self, asked: str | None, dtype: str | None, pinned: Collection[str]) -> str:
        """fp8e4m3 is always W8A8, and int8 is if that is asked for."""
        usual = FP8.name if FP8.name in (dtype, *pinned) else FLOAT32
        if asked not in (None, FLOAT32, usual) and not asked == dtype == INT8.name:
            raise InputError(
                f"for vllm, {option('activations', asked)} cannot apply: activations are rounded "
                f"only to fp8e4m3 or int8, with the same {option('dtype')}"
            )
        return asked or usual

    def input_formats(
        self, activations: str, master: Master, storages: Storages
    ) -> dict[str, ActivationFormat] | None:
        """W8A8 has weights and inputs of one type, and servers leave the head's inputs alone."""
        alike = (k for k in modules.linears(master) if storages[k].dtype.name == activations)
        return dict.fromkeys(alike, ACTIVATION_FORMATS[activations]) or None

    def require_destination(self, path: Path) -> None:
        folder.require_replaceable(path)

    def publish(self, drafts: list[Path], path: Path) -> list[Path]:
        folder.publish(drafts[0], path)
        return [path]

    def read_back(self, path: Path, master: Master) -> SavedModel:
        return read_folder(str(path), locate(path))

    def read(self, name: str, master: Master, tokenizer: Tokenizer | None) -> SavedModel:
        saved = read_folder(name, find_checkpoint(name, "quantized"))
        _require_same_model(saved, master)
        if saved.has_quantised_cache:
            warn(
                f"{name} rounds its keys and values too (kv_cache_scheme), which its row leaves out"
            )
        return saved


RUNTIME = Vllm()
