"""The operator whose entries are evaluated from the samples on each use."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from scipy.spatial import cKDTree

from .._arrays import FLOAT32, Array, DType, Index, InputMatrix
from ..backends import Formula, Points
from ..kernels import FormulaKernel, Kernel, Linear
from .budget import Budget
from .left_looking import LeftLookingSweep
from .precision import DOUBLE, FAST_FLOAT32, SINGLE, Precision
from .protocol import (
    BlockSweep,
    DiagonalRegularizer,
    Operator,
    OperatorCost,
)
from .queries import embed_queries, multiply_cross_kernel
from .right_looking import RightLookingSweep
from .rows import InMemoryRows, Rows, StreamedRows, get_row_bytes, read_rows
from .tiles import TileEvaluator
from .tree import ClusterTree, supports_tree

_PROFILE_FLOPS = 80  # the profile, and moving the entry through the cache
_SKETCH_WIDTH, _SKETCH_SAMPLE_SIZE = 48, 1024
_ERROR_SAMPLE_SIZE = 256
_MAX_SEARCH_TREE_FEATURES = 3


class CrossKernel(NamedTuple):
    """C = k(X, Z), for an operator's samples X and other samples Z."""

    matvec: Callable[[Array], Array]
    rmatvec: Callable[[Array], Array]
    compute_rows: Callable[[Index], Array]
    compute_gram: Callable[[], Array]
    """Returns the lower triangle of k(Z, Z)."""


class MatrixFreeOperator(Operator):
    """A kernel on samples. Beyond the protocol, it evaluates k at new samples."""

    def __init__(
        self,
        source: StreamedRows,
        precision: Precision,
        ridge: DiagonalRegularizer,
        rows: Rows | None = None,
    ) -> None:
        """``rows`` are the samples of ``source``, if they are embedded already."""
        super().__init__(source.context.budget, precision, ridge)
        self._source = replace(source, dtype=self.dtype)
        self._rows = self._source if rows is None else rows
        self._context = context = source.context
        self._tiles = TileEvaluator(context, self.dtype)
        self.kernel, self.feature_count = context.kernel, context.feature_count
        self.is_sparse, self.row_bytes = context.is_sparse, get_row_bytes(source.X)
        self.positive_definite = self.kernel.positive_definite
        self.min_degree = self.kernel.min_degree
        self.origin, self.formula = context.origin, context.formula
        self._is_linear = (
            context.formula is not None
            and getattr(type(self.kernel), "profile", None) is Linear.profile
        )

    def compute_kernel_block(self, rows: Index, columns: Index) -> Array:
        return self._tiles.compute_block(self._rows[rows], self._rows[columns].load())

    def compute_kernel_diagonal(self) -> Array:
        if (
            self.formula
            and self.formula.pairing != "dot"
            and type(self.kernel).diagonal is FormulaKernel.diagonal
        ):
            # It is constant, so the samples need not be embedded.
            return self.kernel.diagonal(self._rows[:1].load()) + self.backend.xp.zeros(
                len(self), self.dtype
            )
        parts = [self.kernel.diagonal(X) for _, X in self._rows.iter_chunks()]
        return self.backend.xp.concatenate(list(map(self.backend.to_device, parts)))

    def compute_kernel_principal_block(self, rows: Index, mirror: bool) -> Array:
        return self._tiles.compute_principal_block(self._rows[rows].load(), mirror)

    def kernel_matvec(
        self, coef: Array, rows: Index | None, columns: Index | None
    ) -> Array:
        if rows is columns is None and self._is_linear:
            # X (Xᵀ coef) is far faster than evaluating XXᵀ.
            primal_coef = sum(
                X.coordinates.T @ coef[chunk] for chunk, X in self.iter_points()
            )
            return self.backend.xp.concatenate(
                [X.coordinates @ primal_coef for _, X in self.iter_points()]
            )
        if rows is None and columns is not None:
            return self._cross_matvec(self._rows[columns].load(), coef)
        if rows is not None and columns is None:
            return self._tiles.matvec(self._rows[rows].to_memory(), self._rows, coef)
        subset = self._rows if rows is None else self._rows[rows]
        return self._tiles.symmetric_matvec(subset, coef)

    def _cross_matvec(self, Z: Points, coef: Array) -> Array:
        """Return k(all samples, Z) @ coef."""
        return self._tiles.matvec(
            self._rows, InMemoryRows(Z, self._context.points_backend), coef
        )

    def _cross_rmatvec(self, Z: Points, values: Array) -> Array:
        """Return k(Z, all samples) @ values."""
        return self._tiles.matvec(
            InMemoryRows(Z, self._context.points_backend), self._rows, values
        )

    def with_kernel(self, kernel: Kernel) -> Self:
        source = replace(self._source, context=self._context.with_kernel(kernel))
        return type(self)(source, self.precision, self.ridge)

    def with_precision(self, precision: Precision) -> Operator:
        if precision == self.precision:
            return self
        if precision < SINGLE:
            return self._reduce_precision(precision)
        return type(self)(self._source, precision, self.ridge)

    def with_budget(self, budget: Budget) -> Operator:
        source = replace(self._source, context=replace(self._context, budget=budget))
        return type(self)(source, self.precision, self.ridge)

    def with_samples(self, X: InputMatrix) -> MatrixFreeOperator:
        """Return the kernel matrix of other samples, with no ridge."""
        ridge = DiagonalRegularizer(0.0, self.backend.to_device(np.ones(X.shape[0])))
        return MatrixFreeOperator(
            self._context.stream_rows(X, self.dtype), self.precision, ridge
        )

    def with_subset(self, indices: Index) -> MatrixFreeOperator:
        """Return K[indices, indices], with no ridge."""
        ridge = DiagonalRegularizer(0.0, self.ridge.weights[self._to_index(indices)])
        return MatrixFreeOperator(
            self._source[indices], self.precision, ridge, self._rows[indices]
        )

    def to_memory(self) -> Self:
        """Return the operator with its samples embedded once."""
        return type(self)(
            self._source, self.precision, self.ridge, self._rows.to_memory()
        )

    def read_samples(self, indices: Index) -> InputMatrix:
        """Return the samples at ``indices`` as they are in X, on the backend."""
        return read_rows(self._source.X, self._source.indices[indices], self.backend)

    def load_points(self, indices: Index | slice = slice(None)) -> Points:
        """Return the samples at ``indices`` in the kernel's coordinates."""
        return self._rows[indices].load()

    def iter_points(self) -> Iterator[tuple[slice, Points]]:
        """Yield all samples in the kernel's coordinates, in as few chunks as fit."""
        return self._rows.iter_chunks()

    def embed_queries(self, X: InputMatrix) -> Points:
        """Return a small batch of new samples in the kernel's coordinates."""
        return embed_queries(X, self._context, self.dtype)

    def compute_tile(self, X: Points, Z: Points) -> Array:
        """Return k(X, Z)."""
        return self._tiles.compute_tile(X, Z)

    def compute_cross_block(self, X: Points) -> Array:
        """Return k(X, all samples). Host only."""
        parts = [self.compute_tile(X, Z) for _, Z in self.iter_points()]
        return parts[0] if len(parts) == 1 else np.hstack(parts)

    def multiply_queries(
        self, X: InputMatrix, coef: Array, dtype: DType, accuracy: float
    ) -> Array:
        """Return k(X, all samples) @ coef, to that relative ``accuracy`` on a tree."""
        tiles = TileEvaluator(self._context, dtype, accuracy)
        return multiply_cross_kernel(tiles, X, replace(self._source, dtype=dtype), coef)

    def build_cross_kernel(self, X: InputMatrix) -> CrossKernel:
        Z = self._context.stream_rows(X, self.dtype).load()
        return CrossKernel(
            partial(self._cross_matvec, Z),
            partial(self._cross_rmatvec, Z),
            lambda rows: self._tiles.compute_block(self._rows[rows], Z),
            partial(self._tiles.compute_principal_block, Z, mirror=False),
        )

    @property
    def has_cusp(self) -> bool:
        return self.kernel.has_cusp

    @property
    def search_tree(self) -> cKDTree | None:
        """A k-d tree of the points, if they are in memory and one suits the kernel."""
        formula, rows = self._context.formula, self._rows
        if (
            formula is not None
            and formula.pairing == "sqeuclidean"
            and self.feature_count <= _MAX_SEARCH_TREE_FEATURES
            and isinstance(rows, InMemoryRows)
        ):
            return rows.search_tree
        return None

    @property
    def tree_dimension(self) -> int:
        return self.feature_count if supports_tree(self._context) else 0

    def build_geometry(self) -> tuple[ClusterTree, Formula]:
        assert self._context.formula is not None
        return self._rows.to_memory().cluster_tree, self._context.formula

    def estimate_cost(self, output_count: int) -> OperatorCost:
        feature_count = self._rows.feature_count
        if self._context.formula is None:
            return OperatorCost(
                OperatorCost().flops_per_entry + 4 * output_count, caches_panels=True
            )
        # A fused entry is evaluated twice, but never stored.
        if self._tiles.can_fuse(feature_count, output_count):
            return OperatorCost(
                _PROFILE_FLOPS + 5 * feature_count + 12 * output_count,
                False,
                feature_count,
            )
        flops_per_feature = 6 if self._context.formula.pairing == "cityblock" else 2
        return OperatorCost(
            _PROFILE_FLOPS + flops_per_feature * feature_count + 4 * output_count,
            True,
            feature_count,
        )

    def start_sweep(
        self, order: Index, output_count: int, batch_size: int
    ) -> BlockSweep:
        tiles, rows = self._tiles, self._rows
        # A right-looking sweep reads all samples from several threads at once.
        if isinstance(rows, InMemoryRows) and tiles.can_fuse(
            rows.feature_count, output_count
        ):
            return RightLookingSweep(tiles, rows[order].load(), output_count)
        return LeftLookingSweep(tiles, rows[order], output_count, batch_size)

    def compute_sketch(self, rng: np.random.Generator) -> Array | None:
        """Return the points, projected on about their leading principal components."""
        if self._context.formula is None:
            return None
        backend, rows, basis = self.backend, self._rows, None
        width = min(_SKETCH_WIDTH, max(self.budget["directions"] // (4 * len(rows)), 8))
        if rows.feature_count > width:
            sample_size = min(
                _SKETCH_SAMPLE_SIZE, self.budget["blocks"] // (16 * rows.feature_count)
            )
            indices = rng.choice(len(rows), min(len(rows), sample_size), replace=False)
            sample = rows[np.sort(indices)].load().coordinates
            sample = sample - sample.mean(axis=0)
            test_matrix = rng.standard_normal((len(sample), width)).astype(self.dtype)
            basis = backend.xp.linalg.qr(sample.T @ backend.to_device(test_matrix))[0]
            basis = backend.xp.linalg.qr(sample.T @ (sample @ basis))[0]
        parts = [
            X.coordinates if basis is None else X.coordinates @ basis
            for _, X in rows.iter_chunks()
        ]
        # Products of these coordinates must stay finite in float32.
        return backend.xp.clip(backend.xp.concatenate(parts), -1e15, 1e15).astype(
            FLOAT32, copy=False
        )

    def _reduce_precision(self, precision: Precision) -> Operator:
        """Convert the points to the backend's faster format, and measure its error."""
        backend, formula, rows = self.backend, self._context.formula, self._rows
        if formula is None or not isinstance(rows, InMemoryRows):
            return self
        convert = (
            backend.quick_points if precision == FAST_FLOAT32 else backend.round_points
        )
        if (points := convert(formula, rows.points)) is None:
            return self
        reduced = MatrixFreeOperator(
            self._source, precision, self.ridge, InMemoryRows(points, backend)
        )
        # Rounding errors are largest far from the origin, so include those points.
        outermost = np.argsort(self.backend.to_host(rows.points.norms))[
            -_ERROR_SAMPLE_SIZE // 4 :
        ]
        sample = np.union1d(
            outermost, np.random.default_rng(0).choice(len(rows), _ERROR_SAMPLE_SIZE)
        )
        exact = self.with_precision(DOUBLE).compute_kernel_block(sample, sample)
        reduced_error, baseline_error = (
            float(((each.compute_kernel_block(sample, sample) - exact) ** 2).mean())
            for each in (reduced, self)
        )
        reduced.entry_error = max(reduced_error - 4 * baseline_error, 0) ** 0.5
        return reduced
