"""A Gauss-Seidel sweep for fused products, in which no thread waits for a step."""

from collections.abc import Iterator
from itertools import chain, islice

from .._arrays import Array
from ..backends import Points
from .tiles import TileEvaluator


class RightLookingSweep:
    """Adds k(other samples, batch) @ step after each step, with no cached entries.

    The next batch is updated first, and takes its step while threads update the rest.
    """

    def __init__(self, tiles: TileEvaluator, points: Points, output_count: int) -> None:
        self._tiles = tiles
        self._points = points
        self._product = tiles.context.backend.xp.zeros((len(points), output_count))
        self._batch = slice(0, 0)
        self._step: Array = None
        self._pending: Iterator[tuple[slice, Array]] = iter(())

    def lower_matvec(self, batch_size: int) -> Array:
        next_batch = slice(self._batch.stop, self._batch.stop + batch_size)
        self._propagate_step(next_batch)
        self._batch = next_batch
        product = self._product[next_batch].copy()
        self._product[next_batch] = 0
        return product

    def record_step(self, step: Array) -> None:
        self._step = step.astype(self._tiles.dtype, copy=False)

    def upper_matvec(self) -> Array:
        self._propagate_step(slice(self._batch.stop, self._batch.stop))
        self._accumulate_products(self._pending)
        return self._product

    def _propagate_step(self, next_batch: slice) -> None:
        """Submit the last step's products, and wait for those of ``next_batch``."""
        if self._step is None:
            return
        tiles, points, step = self._tiles, self._points, self._step
        batch_points = points[self._batch]

        def multiply_rows(rows: slice) -> tuple[slice, Array]:
            return rows, tiles.fused_product(points[rows], batch_points, step)

        other_ranges = (
            slice(0, self._batch.start),
            slice(next_batch.stop, len(points)),
        )
        height = tiles.get_fused_task_height(len(points), len(batch_points))
        chunks = [
            slice(start, min(start + height, part.stop))
            for part in other_ranges
            for start in range(part.start, part.stop, height)
        ]
        priority_tasks = [next_batch] if next_batch.stop > next_batch.start else []
        # Requesting the first result submits every task to the thread pool.
        parts = tiles.context.backend.map(
            multiply_rows, priority_tasks + chunks, ahead=len(chunks) + 1
        )
        self._accumulate_products(
            chain(islice(parts, len(priority_tasks)), self._pending)
        )
        self._pending = parts

    def _accumulate_products(self, parts: Iterator[tuple[slice, Array]]) -> None:
        # Serial, since the products of two steps may be pending for the same row.
        for rows, part in parts:
            self._product[rows] += part
