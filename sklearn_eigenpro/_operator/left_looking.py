"""A Gauss-Seidel sweep over the kernel's lower triangle, one panel per batch."""

from functools import partial

from .._arrays import Array
from ..backends import Points
from .rows import Rows
from .tiles import TileEvaluator

# Beyond this, a tile as wide as the batch has too few rows to multiply efficiently.
_MAX_CACHED_BATCH_SIZE = 2**14


class LeftLookingSweep:
    """Multiplies by the panel k(earlier samples, batch) before and after each step.

    As much of the panel as the budget allows is cached in between. Unlike the
    right-looking sweep, it supports streamed samples, and a shard's external batches.
    """

    def __init__(
        self, tiles: TileEvaluator, rows: Rows, output_count: int, batch_size: int
    ) -> None:
        xp = tiles.context.backend.xp
        self._tiles, self._rows = tiles, rows
        self._swept_count = 0
        self._steps = xp.zeros((len(rows), output_count), tiles.dtype)
        self._upper_product = xp.zeros((len(rows), output_count))

        capacity = tiles.context.budget["panel"] // tiles.dtype.itemsize
        if (
            tiles.can_fuse(rows.feature_count, output_count)
            or batch_size > _MAX_CACHED_BATCH_SIZE
        ):
            capacity = 0
        self._buffer = xp.empty(min(capacity, len(rows) * batch_size), tiles.dtype)

    def lower_matvec(self, batch_size: int) -> Array:
        return self.multiply_panel(
            self._rows[self._swept_count : self._swept_count + batch_size]
        )

    def multiply_panel(self, batch: Rows) -> Array:
        """Return k(batch, earlier samples) @ their steps, and cache the panel."""
        context, self._batch = self._tiles.context, batch
        cached_count = min(self._swept_count, len(self._buffer) // len(batch))
        self._panel = self._buffer[: cached_count * len(batch)].reshape(
            cached_count, len(batch)
        )
        self._uncached = uncached = slice(cached_count, self._swept_count)
        product = self._tiles.matvec(batch, self._rows[uncached], self._steps[uncached])
        if not cached_count:
            return product

        Z = batch.load()

        def multiply_tile(chunk: slice, X: Points, rows: slice) -> Array:
            context.evaluate(X[rows], Z, tile := self._panel[chunk][rows])
            return self._steps[chunk][rows].T @ tile

        # These tiles need no scratch memory, and tall ones suit many features.
        is_wide = batch.feature_count + product.shape[1] > 200
        size_factor = 4 if context.formula and is_wide else 1
        transposed = context.backend.xp.zeros(product.shape[::-1])
        for chunk, X in self._rows[:cached_count].iter_chunks():
            tasks = context.budget.split_rows(len(X), len(Z), size_factor)
            for part in context.backend.map(partial(multiply_tile, chunk, X), tasks):
                transposed += part
        return product + transposed.T

    def record_step(self, step: Array, local_rows: Array = slice(None)) -> None:
        """Add panel @ step to the earlier samples.

        ``local_rows`` selects the batch's samples that are next in this sweep's order.
        """
        context, (height, width) = self._tiles.context, self._panel.shape

        def add_product(rows: slice) -> None:
            self._upper_product[rows] += context.backend.thin_product(
                self._panel[rows], step
            )

        # Tasks are larger, since reading a tile costs far less than evaluating it.
        list(
            context.backend.map(
                add_product, context.budget.split_rows(height, width // 4)
            )
        )
        self._upper_product[self._uncached] += self._tiles.matvec(
            self._rows[self._uncached], self._batch, step
        )
        local_steps = step[local_rows]
        self._steps[self._swept_count : self._swept_count + len(local_steps)] = (
            local_steps
        )
        self._swept_count += len(local_steps)

    def upper_matvec(self) -> Array:
        return self._upper_product
