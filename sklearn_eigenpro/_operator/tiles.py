"""Kernel blocks and products, split into tiles that the backend runs in parallel."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, product
from math import isqrt

from .._arrays import FLOAT64, Array, DType, split_range
from ..backends import Points
from ..backends._formula import LANES
from .context import KernelContext
from .rows import Rows
from .tree import ClusterTree, InexactSumError, TreeSummation, supports_tree

# A fused product stores no tile, so a task is bounded by time and not by memory.
_FUSED_TASK_SIZE_FACTOR = 8

_MIN_TREE_SHAPE = 500, 4000  # targets, sources
_TREE_BYTES_PER_SAMPLE = 300


@dataclass(frozen=True)
class TileEvaluator:
    """Evaluates kernel blocks and products in ``dtype``, and sums them in float64."""

    context: KernelContext
    dtype: DType
    accuracy: float | None = None
    """The relative error tolerance of tree summation. None disables the tree."""

    def compute_block(self, left: Rows, right: Points) -> Array:
        """Return k(left, right)."""
        backend = self.context.backend
        out = backend.xp.empty((len(left), len(right)), self.dtype)

        def evaluate_tile(X: Points, block: Array, rows: slice) -> None:
            self.context.evaluate(X[rows], right, block[rows])

        for chunk, X in left.iter_chunks():
            tasks = self.context.budget.split_rows(len(X), len(right))
            list(backend.map(partial(evaluate_tile, X, out[chunk]), tasks))
        return out

    def compute_principal_block(self, X: Points, mirror: bool) -> Array:
        """Return the lower triangle of k(X, X), and the upper one if ``mirror``."""
        backend = self.context.backend
        side = isqrt(self.context.budget.get_task_entries(len(X) ** 2 // 2))
        if backend.hardware.on_host:
            side = min(side, max(len(X) // 6, 256))  # little waste on the diagonal
        if len(X) <= side:
            return self.compute_tile(X, X)
        out = backend.xp.zeros((len(X), len(X)), self.dtype)

        def evaluate_tile(tile_slices: tuple[slice, slice]) -> None:
            rows, columns = tile_slices
            out[rows, columns] = tile = self.compute_tile(X[rows], X[columns])
            if mirror and rows != columns:
                out[columns, rows] = tile.T

        list(backend.map(evaluate_tile, _list_lower_tiles(split_range(len(X), side))))
        return out

    def compute_tile(self, X: Points, Z: Points) -> Array:
        """Return k(X, Z), evaluated as a single tile."""
        out = self.context.backend.xp.empty((len(X), len(Z)), self.dtype)
        self.context.evaluate(X, Z, out)
        return out

    def matvec(self, left: Rows, right: Rows, coef: Array) -> Array:
        """Return k(left, right) @ coef."""
        if self._can_use_tree(left, right):
            with suppress(InexactSumError):
                return self._sum_over_tree(
                    left, right, coef.astype(FLOAT64, copy=False)
                )
        coef = coef.astype(self.dtype, copy=False)
        out = self.context.backend.xp.zeros((len(left), coef.shape[1]))
        if len(right):
            for rows, X in left.iter_chunks():
                for columns, Z in right.iter_chunks():
                    self._add_product(out[rows], X, Z, coef[columns])
        return out

    def symmetric_matvec(self, rows: Rows, coef: Array) -> Array:
        """Return k(rows, rows) @ coef, using each tile twice."""
        if self.can_fuse(rows.feature_count, coef.shape[1]):
            return self.matvec(rows, rows, coef)
        coef = coef.astype(self.dtype, copy=False)
        out = self.context.backend.xp.zeros(coef.shape)
        for left_chunk, X in rows.iter_chunks():
            for right_chunk, Z in chain(
                [(left_chunk, X)], rows[: left_chunk.start].iter_chunks()
            ):
                self._add_symmetric_product(
                    X,
                    Z,
                    coef[left_chunk],
                    coef[right_chunk],
                    out[left_chunk],
                    out[right_chunk],
                )
        return out

    def can_fuse(self, feature_count: int, output_count: int) -> bool:
        """Return whether products can skip storing tiles, which beats caching them."""
        formula, backend = self.context.formula, self.context.backend
        return formula is not None and backend.can_fuse(
            formula, self.dtype, feature_count, output_count
        )

    def fused_product(self, X: Points, Z: Points, coef: Array) -> Array:
        """Return k(X, Z) @ coef without storing k(X, Z). Requires ``can_fuse``."""
        assert self.context.formula is not None
        return self.context.backend.fused_product(self.context.formula, X, Z, coef)

    def get_fused_task_height(self, height: int, width: int) -> int:
        """Return the rows per task, for a fused product of that shape."""
        entries = self.context.budget.get_task_entries(
            height * width, _FUSED_TASK_SIZE_FACTOR
        )
        return max(entries // width // LANES, 1) * LANES

    def _can_use_tree(self, left: Rows, right: Rows) -> bool:
        return (
            self.accuracy is not None
            and len(left) >= _MIN_TREE_SHAPE[0]
            and len(right) >= _MIN_TREE_SHAPE[1]
            and supports_tree(self.context)
            and self.context.budget.can_allocate(_TREE_BYTES_PER_SAMPLE * len(right))
        )

    def _sum_over_tree(self, left: Rows, right: Rows, coef: Array) -> Array:
        formula, budget, sources = (
            self.context.formula,
            self.context.budget,
            right.to_memory(),
        )
        assert formula is not None
        out = self.context.backend.xp.empty((len(left), coef.shape[1]))
        max_length = max(budget.total // (2 * _TREE_BYTES_PER_SAMPLE), len(right))
        for chunk in split_range(len(left), max_length):
            points = left[chunk].load().coordinates
            # Leaves much narrower than the sources' would save nothing.
            targets = ClusterTree(points, min(max(len(points) / len(right), 1), 4))
            summation = TreeSummation(formula, targets, sources.cluster_tree)
            out[chunk] = summation.matvec(
                coef, budget, relative_tolerance=self.accuracy or 0.0
            )
        return out

    def _add_product(self, out: Array, X: Points, Z: Points, coef: Array) -> None:
        """Add k(X, Z) @ coef to ``out``."""
        is_fused = self.can_fuse(X.coordinates.shape[1], coef.shape[1])
        entries = self.context.budget.get_task_entries(
            len(X) * len(Z), _FUSED_TASK_SIZE_FACTOR if is_fused else 1
        )
        height = min(len(X), max(isqrt(entries), entries // len(Z)))
        if self.context.is_sparse and len(Z) <= entries:  # to use Z's inverted index
            height = min(len(X), entries // len(Z))
        grid = list(
            product(
                _split_at_lanes(len(X), height), split_range(len(Z), entries // height)
            )
        )

        def multiply_tile(tile_slices: tuple[slice, slice]) -> Array:
            rows, columns = tile_slices
            if is_fused:
                return self.fused_product(X[rows], Z[columns], coef[columns])
            return self.compute_tile(X[rows], Z[columns]) @ coef[columns]

        for (rows, _), part in zip(
            grid, self.context.backend.map(multiply_tile, grid), strict=True
        ):
            out[rows] += part

    def _add_symmetric_product(
        self,
        X: Points,
        Z: Points,
        x_coef: Array,
        z_coef: Array,
        x_out: Array,
        z_out: Array,
    ) -> None:
        """Add k(X, Z) @ z_coef to ``x_out`` and, unless X is Z, k(Z, X) @ x_coef."""
        side = isqrt(self.context.budget.get_task_entries(len(X) * len(Z)))
        row_slices = split_range(len(X), side)
        grid = (
            _list_lower_tiles(row_slices)
            if X is Z
            else list(product(row_slices, split_range(len(Z), side)))
        )

        def multiply_tile(tile_slices: tuple[slice, slice]) -> tuple[Array, Array]:
            rows, columns = tile_slices
            tile = self.compute_tile(X[rows], Z[columns])
            return tile @ z_coef[columns], tile.T @ x_coef[rows]

        parts = self.context.backend.map(multiply_tile, grid)
        for (rows, columns), (x_part, z_part) in zip(grid, parts, strict=True):
            x_out[rows] += x_part
            if X is not Z or rows != columns:
                z_out[columns] += z_part


def _split_at_lanes(length: int, max_length: int) -> list[slice]:
    """Split ``range(length)``, at multiples of the SIMD width where possible."""
    step = (
        max_length - max_length % LANES if LANES <= max_length != length else max_length
    )
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def _list_lower_tiles(slices: list[slice]) -> list[tuple[slice, slice]]:
    """Return the (rows, columns) of the tiles on and below the diagonal."""
    return [
        (rows, columns) for i, rows in enumerate(slices) for columns in slices[: i + 1]
    ]
