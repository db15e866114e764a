"""The cached operator that stores only the lower triangle, in half the memory.

A column of that triangle is too scattered to read. So a sweep reads rows alone: a batch
first pulls the earlier steps of the samples with lower indices, and then pushes its own
step to those samples. That takes one and a half times the reads of a full matrix.
"""

import numpy as np

from .._arrays import Array, HostArray, Index, split_range
from .budget import Budget
from .cached import LOOKUP_FLOPS
from .matrix_free import MatrixFreeOperator
from .precision import SINGLE, Precision
from .protocol import BlockSweep, Operator, OperatorCost, WrappedOperator
lazy from ..backends.cpu import triangle_loops

_PANEL_HEIGHT = 512  # rows that are stored with the same length
_TASK_HEIGHT = 64


class TriangularCacheOperator(WrappedOperator):
    """K[i, j] is ``entries[offsets[i] + j]``, for j ≤ i."""

    def __init__(self, inner: MatrixFreeOperator, budget: Budget) -> None:
        super().__init__(inner)
        self.budget, self.row_bytes, n = budget, 0, len(inner)
        lengths = np.minimum(
            (np.arange(n, dtype=np.intp) // _PANEL_HEIGHT + 1) * _PANEL_HEIGHT, n
        )
        self._offsets = np.cumsum(lengths) - lengths
        self._entries = np.zeros(lengths.sum(), self.dtype)

        def fill_panel(start: int) -> None:
            X, stop = (
                inner.load_points(slice(start, start + _PANEL_HEIGHT)),
                lengths[start],
            )
            panel = self._entries[self._offsets[start] :][: len(X) * stop].reshape(
                -1, stop
            )
            for columns in split_range(stop, budget.get_task_entries() // len(X)):
                panel[:, columns] = inner.compute_tile(X, inner.load_points(columns))

        list(self.backend.map(fill_panel, range(0, n, _PANEL_HEIGHT)[::-1]))

    @staticmethod
    def estimate_bytes(operator: Operator) -> int:
        return (
            len(operator)
            * (len(operator) + _PANEL_HEIGHT)
            // 2
            * operator.dtype.itemsize
        )

    def compute_kernel_block(self, rows: Index, columns: Index) -> Array:
        out = np.empty((len(rows), len(columns)), self.dtype)

        def gather_chunk(chunk: slice) -> None:
            i = rows[chunk, None]
            out[chunk] = self._entries.take(
                np.where(
                    i >= columns, self._offsets[i] + columns, self._offsets[columns] + i
                )
            )

        list(
            self.backend.map(
                gather_chunk, self.budget.split_rows(len(rows), 16 * len(columns))
            )
        )
        return out

    def compute_kernel_principal_block(self, rows: Index, mirror: bool) -> Array:
        if mirror or (np.diff(rows) < 0).any():
            return self.compute_kernel_block(rows, rows)
        out = np.zeros((len(rows), len(rows)), self.dtype)
        for chunk in split_range(len(rows), _TASK_HEIGHT):
            out[chunk, : chunk.stop] = self._entries.take(
                self._offsets[rows[chunk], None] + rows[: chunk.stop], mode="clip"
            )
        return out

    def kernel_matvec(
        self, coef: Array, rows: Index | None, columns: Index | None
    ) -> Array:
        if rows is not None or columns is not None:
            return self.inner.kernel_matvec(coef, rows, columns)
        everything = np.arange(len(self))
        out = (
            self.pull_rows(everything, coef.astype(self.dtype))
            + self.compute_kernel_diagonal()[:, None] * coef
        )
        self.push_rows(everything, coef.astype(self.dtype), out)
        return out

    def with_precision(self, precision: Precision) -> Operator:
        return self if precision < SINGLE else self.inner.with_precision(precision)

    def estimate_cost(self, output_count: int) -> OperatorCost:
        dimension = self.inner.estimate_cost(output_count).dimension
        return OperatorCost(LOOKUP_FLOPS + 6 * output_count, dimension=dimension)

    def start_sweep(
        self, order: Index, output_count: int, batch_size: int
    ) -> BlockSweep:
        return _TriangularSweep(self, order, output_count)

    def pull_rows(self, rows: Index, coef: HostArray) -> HostArray:
        """Return L[rows] @ coef, for the strict lower triangle L."""
        out, vectors = (
            np.zeros((len(rows), coef.shape[1])),
            np.ascontiguousarray(coef.T),
        )
        pull = triangle_loops.compile_pull(self.dtype)

        def multiply_chunk(chunk: slice) -> None:
            pull(self._entries, self._offsets, rows[chunk], vectors, out[chunk])

        list(
            self.backend.map(multiply_chunk, split_range(len(rows), _TASK_HEIGHT)[::-1])
        )
        return out

    def push_rows(self, rows: Index, coef: HostArray, out: HostArray) -> None:
        """Add L[rows].T @ coef to ``out``."""
        push, width = (
            triangle_loops.compile_push(self.dtype),
            triangle_loops.CHUNK_WIDTH,
        )
        padded = np.ascontiguousarray(np.pad(coef, [(0, 3), (0, 0)]))

        def multiply_columns(start: int) -> None:
            sums = np.zeros(
                (padded.shape[1], min(width, len(self) - start)), self.dtype
            )
            push(self._entries, self._offsets, rows, padded, start, sums)
            out[start : start + width] += sums.T

        list(self.backend.map(multiply_columns, range(0, rows.max(), width)))


class _TriangularSweep:
    def __init__(
        self, operator: TriangularCacheOperator, order: Index, output_count: int
    ) -> None:
        self._operator, self._remaining = operator, order
        self._batches: list[Index] = []
        self._steps = np.zeros((len(operator), output_count), operator.dtype, order="F")
        self._pushed = np.zeros(self._steps.shape)

    def lower_matvec(self, batch_size: int) -> Array:
        batch, self._remaining = np.split(self._remaining, [batch_size])
        self._batches.append(batch)
        return self._operator.pull_rows(batch, self._steps) + self._pushed[batch]

    def record_step(self, step: Array) -> None:
        self._steps[batch := self._batches[-1]] = step
        self._operator.push_rows(batch, self._steps[batch], self._pushed)
        self._pushed[batch] = 0

    def upper_matvec(self) -> Array:
        parts = []
        for batch in self._batches:
            self._steps[batch] = 0  # which leaves those of the later batches
            parts.append(
                self._operator.pull_rows(batch, self._steps) + self._pushed[batch]
            )
        return np.concatenate(parts)
