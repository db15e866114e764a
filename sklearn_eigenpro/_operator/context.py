"""A kernel with the backend and the budget on which it is evaluated."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from .._arrays import FLOAT64, Array, DType, Index, InputMatrix
from ..backends import Backend, Formula, NumpyBackend, Points
from ..kernels import FormulaKernel, Kernel
from .budget import Budget
from .rows import StreamedRows, read_rows


@dataclass(frozen=True)
class KernelContext:
    """Embeds samples in the kernel's coordinates, and evaluates single tiles.

    ``formula`` is None if the backend cannot evaluate the kernel (a callable, or
    sparse input). Points then stay on the host, and tiles are copied to the device.
    """

    kernel: Kernel
    formula: Formula | None
    budget: Budget
    origin: Array | None = None
    feature_count: int = 0
    """The number of coordinates of an embedded sample."""
    is_sparse: bool = False

    @classmethod
    def from_samples(
        cls, X: InputMatrix, indices: Index, kernel: Kernel, budget: Budget
    ) -> KernelContext:
        """Create the context for the training samples ``X[indices]``."""
        if sparse.issparse(X) or not isinstance(kernel, FormulaKernel):
            return cls(kernel, None, budget, None, X.shape[1], sparse.issparse(X))
        # The median of nine samples is central enough, and robust to outliers.
        subsample, xp = (
            indices[np.arange(9) * (len(indices) - 1) // 8],
            budget.backend.xp,
        )
        sample = read_rows(X, subsample, budget.backend).astype(FLOAT64)
        origin = xp.sort(sample, axis=0)[4]
        feature_count = kernel.transform(origin[None], origin, xp).shape[1]
        return cls(kernel, kernel.formula, budget, origin, feature_count)

    def with_kernel(self, kernel: Kernel) -> KernelContext:
        """Return this context for another kernel of the same kind."""
        if self.formula and isinstance(kernel, FormulaKernel):
            origin: Array = self.origin
            width = kernel.transform(origin[None], origin, self.backend.xp).shape[1]
            return replace(
                self, kernel=kernel, formula=kernel.formula, feature_count=width
            )
        return replace(self, kernel=kernel)

    @property
    def backend(self) -> Backend:
        return self.budget.backend

    @property
    def points_backend(self) -> Backend:
        """The backend that holds the points."""
        if self.formula or self.backend.hardware.on_host:
            return self.backend
        return NumpyBackend()

    def stream_rows(
        self, X: InputMatrix, dtype: DType, indices: Index | None = None
    ) -> StreamedRows:
        """Return ``X[indices]`` as rows that take no memory until they are loaded."""
        indices = np.arange(X.shape[0]) if indices is None else indices
        return StreamedRows(self, X, indices, dtype)

    def evaluate(self, X: Points, Z: Points, out: Array) -> None:
        """Write k(X, Z) to the contiguous array ``out``."""
        if self.formula:
            self.backend.evaluate(self.formula, X, Z, out)
        elif self.backend.hardware.on_host:
            self.kernel.evaluate(X, Z, out)
        else:
            tile = np.empty(out.shape, out.dtype)
            self.kernel.evaluate(X, Z, tile)
            out[...] = self.backend.to_device(tile)
