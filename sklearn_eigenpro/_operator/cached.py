"""The operator whose kernel matrix is evaluated once and cached on the host."""

import numpy as np

from .._arrays import Array, Index, split_range
from .budget import Budget
from .precision import SINGLE, Precision
from .protocol import Operator, OperatorCost, WrappedOperator

LOOKUP_FLOPS = 120  # the cost of reading an entry twice
_MAX_ACCUMULATOR_VALUES = 2**13


class CachedKernelOperator(WrappedOperator):
    """Reads entries from a stored K, for kernels that cost more to evaluate."""

    def __init__(self, inner: Operator, budget: Budget) -> None:
        super().__init__(inner)
        self.budget, self.row_bytes = budget, 0
        self._matrix = inner.compute_kernel_principal_block(
            np.arange(len(inner)), mirror=True
        )

    def compute_kernel_block(self, rows: Index, columns: Index) -> Array:
        if len(rows) > 8 * len(columns):  # K is symmetric, and rows are contiguous
            return np.ascontiguousarray(self._gather_block(columns, rows).T)
        return self._gather_block(rows, columns)

    def compute_kernel_principal_block(self, rows: Index, mirror: bool) -> Array:
        return self._gather_block(rows, rows, lower=not mirror)

    def kernel_matvec(
        self, coef: Array, rows: Index | None, columns: Index | None
    ) -> Array:
        if rows is not None:
            return self.inner.kernel_matvec(coef, rows, columns)
        if columns is None:
            return self.budget.multiply_matrix(self._matrix, coef)
        self.add_columns(out := np.zeros((len(self), coef.shape[1])), coef, columns)
        return out

    def compute_kernel_diagonal(self) -> Array:
        return self._matrix.diagonal()

    def with_precision(self, precision: Precision) -> Operator:
        return self if precision < SINGLE else self.inner.with_precision(precision)

    def estimate_cost(self, output_count: int) -> OperatorCost:
        dimension = self.inner.estimate_cost(output_count).dimension
        return OperatorCost(LOOKUP_FLOPS + 4 * output_count, dimension=dimension)

    def _gather_block(self, rows: Index, columns: Index, lower: bool = False) -> Array:
        out = np.zeros((len(rows), len(columns)), self.dtype)
        row_offsets = rows[:, None].astype(np.int64) * len(
            self
        )  # past 2³¹ on Windows too
        entries = self._matrix.reshape(-1)

        def gather_chunk(chunk: slice) -> None:
            prefix = slice(chunk.stop if lower else None)
            out[chunk, prefix] = entries.take(row_offsets[chunk] + columns[prefix])

        list(
            self.backend.map(
                gather_chunk, self.budget.split_rows(len(rows), 16 * len(columns))
            )
        )
        return out

    def add_columns(self, out: Array, coef: Array, columns: Index) -> None:
        coef = coef.astype(self.dtype, copy=False)
        workers = self.backend.hardware.workers
        chunk_entries = self.budget["scratch"] // (16 * workers)

        def add_to_rows(rows: slice) -> None:
            # K is symmetric, so its contiguous rows serve as the columns.
            for chunk in split_range(
                len(columns), chunk_entries // (rows.stop - rows.start)
            ):
                out[rows] += self.backend.combine_rows(
                    self._matrix, columns[chunk], rows, coef[chunk]
                )

        # Long enough for sequential reads, short enough for the sums to stay in cache.
        height = min(
            max(_MAX_ACCUMULATOR_VALUES // coef.shape[1], 1024),
            -(-len(self) // workers),
        )
        list(self.backend.map(add_to_rows, split_range(len(self), height)))
