"""The operator whose samples are sharded across the workers of a cluster.

Sample i is on worker i mod W, so every neighborhood is evenly distributed. A batch
costs one round trip, which carries its points and the previous batch's step.
"""

from weakref import WeakKeyDictionary

import numpy as np

from .._arrays import Array, DType, HostArray, Index, split_range
from ..backends import Backend, Cluster, Formula, Points
from ..kernels import Kernel
from .budget import Budget
from .context import KernelContext
from .left_looking import LeftLookingSweep
from .matrix_free import MatrixFreeOperator
from .precision import SINGLE, Precision
from .protocol import BlockSweep, Operator
from .rows import InMemoryRows, Rows
from .tiles import TileEvaluator

_MAX_MESSAGE_VALUES = 2**23

_WORKER_PRECISIONS: WeakKeyDictionary[Cluster, Precision] = WeakKeyDictionary()


class ShardedOperator(MatrixFreeOperator):
    """Workers compute the O(n²) products, and this process computes blocks."""

    @property
    def cluster(self) -> Cluster:
        """The cluster, after sending it the samples at this operator's precision."""
        cluster, context = self.backend.cluster, self._context
        assert cluster is not None
        if _WORKER_PRECISIONS.get(cluster) != self.precision:
            _WORKER_PRECISIONS[cluster] = self.precision
            cluster.place(
                Shard, context.kernel, context.formula, self.dtype, self.budget.total
            )
            chunk_size = cluster.size * max(
                _MAX_MESSAGE_VALUES // self._rows.feature_count, 1
            )
            for chunk in split_range(len(self), chunk_size):
                indices = np.arange(chunk.start, chunk.stop)
                masks = self.compute_worker_masks(indices)
                cluster.call(
                    "receive_points",
                    [(self.load_points(indices[mask]),) for mask in masks],
                )
            cluster.broadcast("join_points")
        return cluster

    def compute_worker_masks(self, rows: Index) -> list[HostArray]:
        """Return, for each worker, the mask of the ``rows`` that it holds."""
        return [
            rows % self.cluster.size == worker for worker in range(self.cluster.size)
        ]

    def _cross_matvec(self, Z: Points, coef: Array) -> Array:
        out = np.empty((len(self), coef.shape[1]))
        for worker, part in enumerate(self.cluster.broadcast("cross_matvec", Z, coef)):
            out[worker :: self.cluster.size] = part
        return out

    def _cross_rmatvec(self, Z: Points, values: Array) -> Array:
        size = self.cluster.size
        arguments = [(Z, values[worker::size]) for worker in range(size)]
        return sum(self.cluster.call("cross_rmatvec", arguments))

    def kernel_matvec(
        self, coef: Array, rows: Index | None, columns: Index | None
    ) -> Array:
        if rows is None and columns is None:
            return np.concatenate(
                [self._cross_rmatvec(Z, coef) for _, Z in self._rows.iter_chunks()]
            )
        return super().kernel_matvec(coef, rows, columns)

    def with_precision(self, precision: Precision) -> Operator:
        return self if precision < SINGLE else super().with_precision(precision)

    def start_sweep(
        self, order: Index, output_count: int, batch_size: int
    ) -> BlockSweep:
        return _ShardedSweep(self, order, output_count, batch_size)


class _ShardedSweep:
    """Runs a sweep on every shard, and sums their products."""

    def __init__(
        self,
        operator: ShardedOperator,
        order: Index,
        output_count: int,
        batch_size: int,
    ) -> None:
        self._operator = operator
        self._cluster = cluster = operator.cluster
        self._order = self._remaining = order
        self._pending_step: tuple[Array, Index] | None = None
        local_orders = [
            order[mask] // cluster.size for mask in operator.compute_worker_masks(order)
        ]
        cluster.call(
            "start_sweep",
            [(local_order, output_count, batch_size) for local_order in local_orders],
        )

    def lower_matvec(self, batch_size: int) -> Array:
        self._batch, self._remaining = (
            self._remaining[:batch_size],
            self._remaining[batch_size:],
        )
        Z = self._operator.load_points(self._batch)
        return sum(self._cluster.broadcast("advance_sweep", self._pending_step, Z))

    def record_step(self, step: Array) -> None:
        self._pending_step = step, self._batch % self._cluster.size

    def upper_matvec(self) -> Array:
        parts = self._cluster.broadcast("finish_sweep", self._pending_step)
        product = np.empty((len(self._order), parts[0].shape[1]))
        for mask, part in zip(
            self._operator.compute_worker_masks(self._order), parts, strict=True
        ):
            product[mask] = part
        return product


class Shard:
    """One worker's samples. It runs a left-looking sweep on the worker's backend."""

    def __init__(
        self,
        backend: Backend,
        worker_index: int,
        kernel: Kernel,
        formula: Formula | None,
        dtype: DType,
        max_bytes: int,
    ) -> None:
        free_bytes = backend.free_memory()
        total = (
            min(max_bytes, free_bytes) if backend.hardware.on_host else free_bytes // 2
        )
        context = KernelContext(kernel, formula, Budget(backend, total))
        self._tiles = TileEvaluator(context, dtype)
        self._backend = backend
        self._worker_index = worker_index
        self._received: list[Points] = []

    def receive_points(self, points: Points) -> None:
        self._received.append(points)

    def join_points(self) -> None:
        self._rows = self._to_rows(Points.join(self._received))
        self._received = []

    def cross_matvec(self, Z: Points, coef: HostArray) -> HostArray:
        return self._multiply_kernel(self._rows, self._to_rows(Z), coef)

    def cross_rmatvec(self, Z: Points, values: HostArray) -> HostArray:
        return self._multiply_kernel(self._to_rows(Z), self._rows, values)

    def start_sweep(self, order: Index, output_count: int, batch_size: int) -> None:
        self._sweep = LeftLookingSweep(
            self._tiles, self._rows[order], output_count, batch_size
        )

    def advance_sweep(
        self, last_step: tuple[HostArray, HostArray] | None, Z: Points
    ) -> HostArray:
        self._record_step(last_step)
        return self._backend.to_host(self._sweep.multiply_panel(self._to_rows(Z)))

    def finish_sweep(self, last_step: tuple[HostArray, HostArray] | None) -> HostArray:
        self._record_step(last_step)
        return self._backend.to_host(vars(self).pop("_sweep").upper_matvec())

    def _multiply_kernel(self, left: Rows, right: Rows, coef: HostArray) -> HostArray:
        product = self._tiles.matvec(left, right, self._backend.to_device(coef))
        return self._backend.to_host(product)

    def _record_step(self, last_step: tuple[HostArray, HostArray] | None) -> None:
        if last_step is not None:
            step, owners = last_step
            self._sweep.record_step(
                self._backend.to_device(step),
                self._backend.to_device(np.flatnonzero(owners == self._worker_index)),
            )

    def _to_rows(self, points: Points) -> InMemoryRows:
        points_backend = self._tiles.context.points_backend
        if not points_backend.hardware.on_host:
            points = Points(*map(points_backend.to_device, vars(points).values()))
        return InMemoryRows(points, points_backend)
