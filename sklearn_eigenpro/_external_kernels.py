"""Kernels that the user supplies as a function or a matrix. They run on the host."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from ._arrays import FLOAT64, Array, DType, HostArray, InputMatrix, split_range
from .backends import Points
from .kernels import Kernel

_CALLABLE_ADVICE = (
    "A callable kernel takes two sets of samples, k(X, Z), and returns an array of "
    "shape "
    "(len(X), len(Z)). For a function f of two single samples, as KernelRidge takes, "
    "pass kernel=lambda X, Z: sklearn.metrics.pairwise_kernels(X, Z, metric=f)."
)


@dataclass(frozen=True)
class CallableKernel(Kernel):
    """A function that returns the kernel's block for two sets of samples."""

    function: Callable[[InputMatrix, InputMatrix], Any]
    needs_dense: bool = False
    training_diagonal: Callable[[HostArray], HostArray] | None = None
    """The ``diag`` method of a Gaussian-process kernel, which includes white noise."""

    def embed(
        self, rows: InputMatrix, origin: Array | None, dtype: DType, xp: Any
    ) -> Points:
        # We cannot center for an unknown function, so samples stay in float64.
        return super().embed(rows, origin, FLOAT64, xp)

    def evaluate(self, X: Points, Z: Points, out: HostArray) -> None:
        left, right = X.coordinates, Z.coordinates
        if self.needs_dense and sparse.issparse(left):
            left, right = left.toarray(), right.toarray()
        block = self.function(left, right)
        block = block.toarray() if sparse.issparse(block) else np.asarray(block)
        if block.shape != out.shape:
            raise ValueError(
                f"The kernel returned shape {block.shape} for {len(X)} and {len(Z)} "
                f"samples. {_CALLABLE_ADVICE}"
            )
        if not np.isfinite(block).all():
            raise ValueError(
                "The kernel returned NaN or infinity. Check it on equal samples, where "
                "a squared distance can round to a negative number."
            )
        out[...] = block

    def diagonal(self, X: Points) -> Array:
        parts = []
        for rows in split_range(len(X), 64):
            chunk = X[rows]
            block = np.empty((len(chunk), len(chunk)))
            self.evaluate(chunk, chunk, block)
            parts.append(block.diagonal())
        return np.concatenate(parts)

    def compute_nugget(self, X: InputMatrix) -> HostArray | None:
        """Return what the kernel adds on the diagonal of the training matrix alone."""
        if self.training_diagonal is None:
            return None
        parts = []
        for rows in split_range(X.shape[0], 4096):
            dense = X[rows].toarray() if sparse.issparse(X) else X[rows]
            points = self.embed(dense, None, FLOAT64, np)
            total = self.training_diagonal(points.coordinates)
            parts.append(total - self.diagonal(points))
        nugget: HostArray = np.concatenate(parts)
        return nugget if nugget.max() > 1e-12 * abs(total).max() else None

    def validate_input(self, X: InputMatrix) -> None:
        """Reject a function of the wrong form, before any real work is done."""
        points = self.embed(X[:8], None, FLOAT64, np)
        subset = points[: max(len(points) - 1, 1)]
        block = np.empty((len(points), len(subset)))
        try:
            self.evaluate(points, subset, block)
        except (ValueError, TypeError, IndexError) as error:
            if str(error).startswith("The kernel returned"):
                raise
            raise ValueError(
                f"The kernel failed on {len(points)} and {len(subset)} samples: "
                f"{error}. {_CALLABLE_ADVICE}"
            ) from error
        _require_symmetric(block[: len(subset)], "The kernel")


@dataclass(frozen=True)
class PrecomputedKernel(Kernel):
    """Entries looked up in a matrix. A point is the index of a row or a column."""

    matrix: InputMatrix

    def embed(
        self, rows: InputMatrix, origin: Array | None, dtype: DType, xp: Any
    ) -> Points:
        return super().embed(rows, origin, FLOAT64, xp)

    def evaluate(self, X: Points, Z: Points, out: HostArray) -> None:
        block = self.matrix[np.ix_(_get_indices(X), _get_indices(Z))]
        out[...] = block.toarray() if sparse.issparse(block) else block

    def diagonal(self, X: Points) -> Array:
        return self.matrix.diagonal()[_get_indices(X)]

    def validate_input(self, X: InputMatrix) -> None:
        """Reject a matrix that cannot be the kernel of the training samples."""
        if X.shape[0] != X.shape[1]:
            raise ValueError(
                'kernel="precomputed" requires a square matrix, with a row and a '
                "column "
                f"for each training sample. Got shape {X.shape}."
            )
        _require_symmetric(X, "The precomputed matrix")

    @staticmethod
    def to_index_matrix(indices: HostArray) -> HostArray:
        """Return an input matrix whose samples are these row or column indices."""
        return indices[:, None].astype(FLOAT64)


def is_gaussian_process_kernel(kernel: object) -> bool:
    """Return whether it is an object from ``sklearn.gaussian_process.kernels``."""
    return hasattr(kernel, "diag") and hasattr(kernel, "is_stationary")


def _require_symmetric(matrix: InputMatrix, subject: str) -> None:
    """Raise unless a square matrix equals its transpose, up to float32 rounding."""
    # Symmetric matrices, and almost no others, give M v = Mᵀ v for a random v.
    probe = np.random.default_rng(0).standard_normal(matrix.shape[0])
    probe = probe.astype(np.result_type(matrix.dtype, np.float32))
    product = matrix @ probe
    if np.linalg.norm(product - matrix.T @ probe) > 1e-3 * np.linalg.norm(product):
        raise ValueError(
            f"{subject} is not symmetric: k(x, z) must equal k(z, x) on the training "
            "samples. Use (K + K.T) / 2 if the difference is noise."
        )


def _get_indices(points: Points) -> HostArray:
    indices: HostArray = points.coordinates[:, 0].astype(np.intp)
    return indices
