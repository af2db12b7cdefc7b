"""H = Σ x xᵀ over each matrix's inputs, from the master weights, gathered a layer at a time.

The squared error that a change ΔW makes in the matrix's outputs is then tr(ΔW H ΔWᵀ).
"""

from collections.abc import Generator
from typing import cast

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.backends.base import Backend
from dtypesweep.backends.operators import Matrix, Operators, Tensor
from dtypesweep.errors import BackendError
from dtypesweep.models.blocks.layer import run_layer
from dtypesweep.models.blocks.parts import LayerState
from dtypesweep.models.blocks.smoke import run_smoke
from dtypesweep.models.language import Schedule
from dtypesweep.models.mounted import MountedWeights
from dtypesweep.models.stored import StoredModel
from dtypesweep.spec.architecture import EMBEDDING, FINAL_NORM, is_swept
from dtypesweep.spec.master import Master


class _Tap:
    """The backend's operators, with every input to these matrices added to their Hessians."""

    def __init__(self, mounted: MountedWeights, names: list[str]) -> None:
        self._mounted, self._backend = mounted, mounted.backend
        self._sums: dict[str, Tensor] = {}
        for name in filter(is_swept, names):
            columns = mounted.model.master.tensors[name].shape[1]
            self._sums[name] = self._backend.empty(columns, columns)
            self._backend.zero(self._sums[name])
        self.operators = cast(Operators, self)

    def __getattr__(self, name: str) -> object:
        return getattr(self._backend, name)

    def add(self, name: str, x: Tensor) -> None:
        self._backend.gram(x, x, self._sums[name])

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        out: Tensor,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> None:
        self.add(self._mounted.origin(matrix).master.name, x)
        self._backend.linear(x, matrix, out, bias, residual)

    def hessians(self) -> dict[str, Array]:
        hessians = {name: self._backend.read(total) for name, total in self._sums.items()}
        for name, hessian in hessians.items():
            if not np.isfinite(hessian.diagonal()).all():
                raise BackendError(
                    f"in calibration, the inputs of {name} hold a NaN or an infinity"
                )
        return hessians


def layer_hessians(
    backend: Backend, master: Master, inputs: Array
) -> Generator[dict[str, Array], None, None]:
    """Yields those of each layer's matrices, and last the head's. An embedding has no inputs."""
    mounted, architecture = (
        MountedWeights(backend, StoredModel.unrounded(master)),
        master.architecture,
    )
    with backend.scope():
        if master.is_smoke:
            tap = _Tap(mounted, master.matrices)
            run_smoke(mounted, inputs, tap.operators)
            yield tap.hessians()
            return
        x = backend.empty(inputs.size, architecture.width)
        with mounted.block({"table": EMBEDDING}) as weights:
            backend.embed(weights.matrices["table"], backend.upload(inputs.reshape(-1, 1)), x)
        windows, length = inputs.shape
        pieces = Schedule.of(backend, architecture, windows, length, None).pieces
        for index in range(architecture.layers):
            with mounted.block(names := master.layer(index)) as weights:
                tap = _Tap(mounted, [*names.values()])
                for piece in pieces:
                    with backend.scope():
                        state = LayerState.empty(backend, architecture, piece.sequences)
                        state.reset(backend)
                        run_layer(
                            tap.operators,
                            architecture,
                            weights,
                            x[piece.start : piece.stop, :],
                            state,
                        )
                hessians = tap.hessians()
            yield hessians
        with mounted.block({"weight": FINAL_NORM}) as weights:
            backend.rmsnorm(x, weights.tensors["weight"], x, architecture.epsilon)
        tap = _Tap(mounted, [master.head])
        tap.add(master.head, x)
        yield tap.hessians()
