"""The interface of the matrix A = K + diag(ridge), as the solvers use it.

Indices are sorted host arrays. The block methods and ``start_sweep`` also accept
device arrays, so that an epoch needs no transfer.
"""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol, Self

import numpy as np

from .._arrays import FLOAT64, Array, HostArray, Index, add_to_diagonal
from ..backends import Formula
from .budget import Budget
from .precision import Precision
from .tree import ClusterTree


@dataclass(frozen=True)
class DiagonalRegularizer:
    """The diagonal of A - K. Its arrays are float64, on the backend."""

    alpha: float
    weights: Array
    nugget: Array | float = 0.0

    @cached_property
    def values(self) -> Array:
        return self.alpha / self.weights + self.nugget


class OperatorCost(NamedTuple):
    """The cost model from which a solver chooses its sizes."""

    flops_per_entry: int = 4000
    """For an entry of the lower triangle over one epoch, as matrix-product flops."""
    caches_panels: bool = False
    """Whether a sweep is faster if the budget holds a batch against all samples."""
    dimension: float = np.inf


class BlockSweep(Protocol):
    """One Gauss-Seidel pass over the samples in a given order, a batch at a time.

    It covers the entries of A between different batches. The diagonal blocks are
    left to the caller, which often has them already.
    """

    def lower_matvec(self, batch_size: int) -> Array:
        """Advance to the next batch, and return A[batch, earlier] @ steps."""

    def record_step(self, step: Array) -> None:
        """Store the change in the batch's coefficients."""

    def upper_matvec(self) -> Array:
        """Return A[i, later batches] @ steps, for each sample i in the order."""


class Operator(ABC):
    """Subclasses need only ``compute_kernel_block``. Other overrides are faster."""

    positive_definite = False
    """Whether K is known to be positive definite."""
    min_degree = -1
    """The degree of the polynomials that a spline kernel requires to be eliminated."""
    row_bytes = 0
    """The memory of one sample's coordinates while they are in use."""
    entry_error = 0.0
    """The root-mean-square error of an entry, beyond twice that of its dtype."""

    def __init__(
        self, budget: Budget, precision: Precision, ridge: DiagonalRegularizer
    ) -> None:
        self.budget, self.backend = budget, budget.backend
        self.precision, self.dtype = precision, precision.dtype
        self.ridge = ridge

    def __len__(self) -> int:
        return len(self.ridge.weights)

    @cached_property
    def diagonal(self) -> Array:
        """The diagonal of A in float64, with ones in place of zeros."""
        diagonal = self.compute_kernel_diagonal().astype(FLOAT64) + self.ridge.values
        return self.backend.xp.where(diagonal == 0, 1.0, diagonal)

    def compute_block(self, rows: Index, columns: Index) -> Array:
        """Return A[rows, columns], each in any order."""
        block = self.compute_kernel_block(rows, columns)
        common = np.intersect1d(rows, columns, assume_unique=True, return_indices=True)
        if len(common[0]):
            indices, i, j = map(self.backend.to_device, common)
            block[i, j] += self.ridge.values[indices].astype(self.dtype)
        return block

    def compute_principal_block(self, rows: Index, mirror: bool = False) -> Array:
        """Return the lower triangle of A[rows, rows], and the upper if ``mirror``."""
        block = self.compute_kernel_principal_block(rows, mirror)
        add_to_diagonal(
            block, self.ridge.values[self._to_index(rows)].astype(self.dtype)
        )
        return block

    def matvec(
        self, coef: Array, rows: Index | None = None, columns: Index | None = None
    ) -> Array:
        """Return A[rows, columns] @ coef in float64.

        Each of ``rows`` and ``columns`` is None for all, or both are the same array.
        """
        if rows is columns is not None and len(coef) == len(self):
            rows = columns = None
        out = self.kernel_matvec(coef, rows, columns)
        index = self._to_index(columns if rows is None else rows)
        diagonal_coef = coef[index] if columns is None else coef
        out[index if rows is None else ...] += (
            self.ridge.values[index][:, None] * diagonal_coef
        )
        return out

    def approximate_matvec(self, coef: Array, error_norms: HostArray) -> Array:
        """Return A @ coef, with an error of at most ``error_norms`` in each column."""
        return self.matvec(coef)

    def recover_solution(self, coef: Array) -> tuple[Array, Array]:
        """Return the dual coefficients, and those of any trend that A eliminates."""
        return coef, None

    def to_surrogate(self) -> Operator:
        """Return a matrix with cheap blocks that acts as A on all valid solutions."""
        return self

    def with_alpha(self, alpha: float) -> Self:
        other = copy.copy(self)
        other.ridge = replace(self.ridge, alpha=alpha)
        vars(other).pop("diagonal", None)
        return other

    @abstractmethod
    def compute_kernel_block(self, rows: Index, columns: Index) -> Array:
        """Return K[rows, columns] as a new array."""

    def compute_kernel_diagonal(self) -> Array:
        chunks = np.array_split(np.arange(len(self)), len(self) // 64 + 1)
        blocks = [self.compute_kernel_block(rows, rows).diagonal() for rows in chunks]
        return self.backend.xp.concatenate(blocks)

    def compute_kernel_principal_block(self, rows: Index, mirror: bool) -> Array:
        return self.compute_kernel_block(rows, rows)

    def kernel_matvec(
        self, coef: Array, rows: Index | None, columns: Index | None
    ) -> Array:
        row_indices, column_indices = (
            np.arange(len(self)) if i is None else i for i in (rows, columns)
        )
        chunks = self.budget.split_rows(len(row_indices), len(column_indices))
        parts = [
            self.compute_kernel_block(row_indices[chunk], column_indices) @ coef
            for chunk in chunks
        ]
        return self.backend.xp.concatenate(parts).astype(FLOAT64)

    def add_columns(self, out: Array, coef: Array, columns: Index) -> None:
        """Add K[:, columns] @ coef to ``out``."""
        out += self.kernel_matvec(coef, None, columns)

    def with_precision(self, precision: Precision) -> Operator:
        """Return the same matrix at that precision, or at a higher one."""
        return self

    def with_budget(self, budget: Budget) -> Operator:
        """Return the same matrix, with another memory budget."""
        other = copy.copy(self)
        other.budget = budget
        return other

    @property
    def has_cusp(self) -> bool:
        """Whether K comes from a kernel that is rough at distance 0."""
        return False

    @property
    def tree_dimension(self) -> int:
        """The number of coordinates if tree summation applies, and otherwise 0."""
        return 0

    def build_geometry(self) -> tuple[ClusterTree, Formula]:
        """Return the points' tree and the kernel. Requires ``tree_dimension`` > 0."""
        raise TypeError(f"{type(self).__name__} has no coordinates to build a tree on.")

    def estimate_cost(self, output_count: int) -> OperatorCost:
        return OperatorCost()

    def compute_sketch(self, rng: np.random.Generator) -> Array | None:
        """Return low-dimensional coordinates that preserve neighborhoods, or None."""
        return None

    def start_sweep(
        self, order: Index, output_count: int, batch_size: int
    ) -> BlockSweep:
        """Start a pass over ``order``, in batches of at most ``batch_size``."""
        return ColumnUpdateSweep(self, order, output_count)

    def _to_index(self, rows: Index | None) -> Array:
        return slice(None) if rows is None else self.backend.to_device(rows)


class WrappedOperator(Operator):
    """The matrix of ``inner``. A subclass overrides the methods that it changes."""

    def __init__(self, inner: Operator) -> None:
        super().__init__(inner.budget, inner.precision, inner.ridge)
        self.inner, self.positive_definite = inner, inner.positive_definite
        self.row_bytes, self.min_degree = inner.row_bytes, inner.min_degree

    def compute_kernel_block(self, rows: Index, columns: Index) -> Array:
        return self.inner.compute_kernel_block(rows, columns)

    def compute_kernel_diagonal(self) -> Array:
        return self.inner.compute_kernel_diagonal()

    def with_alpha(self, alpha: float) -> Self:
        other = super().with_alpha(alpha)
        other.inner = self.inner.with_alpha(alpha)
        return other

    @property
    def has_cusp(self) -> bool:
        return self.inner.has_cusp

    @property
    def tree_dimension(self) -> int:
        return self.inner.tree_dimension

    def build_geometry(self) -> tuple[ClusterTree, Formula]:
        return self.inner.build_geometry()

    def estimate_cost(self, output_count: int) -> OperatorCost:
        return self.inner.estimate_cost(output_count)

    def compute_sketch(self, rng: np.random.Generator) -> Array | None:
        return self.inner.compute_sketch(rng)


class ColumnUpdateSweep:
    """The default sweep: adds K[:, batch] @ step to all rows after each batch."""

    def __init__(self, operator: Operator, order: Index, output_count: int) -> None:
        self._operator = operator
        self._order = self._remaining = order
        self._product = operator.backend.xp.zeros((len(operator), output_count))

    def lower_matvec(self, batch_size: int) -> Array:
        self._batch, self._remaining = (
            self._remaining[:batch_size],
            self._remaining[batch_size:],
        )
        return self._product[self._operator.backend.to_device(self._batch)]

    def record_step(self, step: Array) -> None:
        if len(self._batch) < len(self._order):
            self._operator.add_columns(self._product, step, self._batch)
        self._product[self._operator.backend.to_device(self._batch)] = 0

    def upper_matvec(self) -> Array:
        return self._product[self._operator.backend.to_device(self._order)]
