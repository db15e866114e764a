"""Variances in linear time, from a multiscale summary of the samples for each cell.

Space is divided into cells that hold a few dozen samples. A cell's queries share one
small kriging system. It has the samples in and around the cell, and for each more
distant cluster one sample that carries the cluster's total weight. Neighbors alone
would miss how the distant samples average the noise out.
"""

from collections.abc import Callable

import numpy as np
from scipy.spatial import cKDTree

from .._arrays import HostArray, Index, add_to_diagonal, split_range
from .._linalg import KrigingFactor
from .._operator import MatrixFreeOperator
from ..backends import Points
from .variances import KrigingEstimator, KrigingTask, LooPredictions
lazy from ..backends.cpu import multiscale

MAX_CELL_DIMENSION = 3
"""With more coordinates, each query is a cell of its own."""

# By dimension: the size of a summary, and the samples in the ball around a cell.
_SIZES = {1: (128, 48), 2: (200, 64), 3: (320, 96)}
_SMOOTH_SIZE_FACTOR = 2  # smooth kernels have no screening effect
_SAMPLES_PER_TERM = 4
_ROOT_SIZE, _MAX_HALVINGS = 2**8, 50  # the first is relative to the samples' extent
_CELLS_PER_TASK, _QUERIES_PER_BATCH = 16, 1024
_MIN_RIDGE = 1e-100


class CellVarianceEstimator(KrigingEstimator):
    """The cells depend on the samples alone, so queries do not affect each other."""

    def __init__(self, operator: MatrixFreeOperator, basis: HostArray) -> None:
        points = operator.load_points().coordinates
        (n, dimension), self._basis = points.shape, basis
        size, self._ball_count = _SIZES[min(dimension, MAX_CELL_DIMENSION)]
        size *= 1 if operator.has_cusp else _SMOOTH_SIZE_FACTOR
        self._size = max(size, _SAMPLES_PER_TERM * basis.shape[1])
        self._nodes, self._boxes = (
            np.empty((2 * n, 2), np.intp),
            np.empty((2 * n, 2 * dimension + 1)),
        )
        multiscale.compile_tree_builder()(
            points, 1 / operator.ridge.values.clip(_MIN_RIDGE), self._nodes, self._boxes
        )
        self._search_tree = None
        if dimension <= MAX_CELL_DIMENSION:
            self._search_tree = operator.search_tree or cKDTree(
                points, balanced_tree=False
            )

    def map_factors(
        self, task: KrigingTask, operator: MatrixFreeOperator, X: Points
    ) -> HostArray:
        def run_batches(
            factor: KrigingFactor, indices: Index, queries: Index
        ) -> HostArray:
            samples = operator.with_subset(indices)
            batches = split_range(len(queries), _QUERIES_PER_BATCH)
            return np.concatenate(
                [task(factor, samples, queries[batch]) for batch in batches]
            )

        return self._map_cells(run_batches, operator, X)

    def predict_loo(
        self,
        operator: MatrixFreeOperator,
        indices: Index,
        targets: HostArray,
        dual_coef: HostArray,
    ) -> LooPredictions:
        def compute_inverse_diagonal(
            factor: KrigingFactor, members: Index, queries: Index
        ) -> HostArray:
            # A sample that coincides with another has that one as its representative.
            offsets = (
                operator.load_points(indices[queries]).coordinates[:, None]
                - operator.load_points(members).coordinates
            )
            return factor.compute_inverse_diagonal(
                operator.backend, abs(offsets).sum(axis=2).argmin(axis=1)
            )

        inverse_diagonal = self._map_cells(
            compute_inverse_diagonal, operator, operator.load_points(indices)
        )
        coef = np.column_stack([dual_coef[indices], np.zeros(len(indices))])
        return LooPredictions.from_solution(
            coef, inverse_diagonal.clip(1e-300), operator.ridge.values[indices]
        )

    def _map_cells(
        self,
        task: Callable[[KrigingFactor, Index, Index], HostArray],
        operator: MatrixFreeOperator,
        X: Points,
    ) -> HostArray:
        """Call ``task`` with each cell's factor, its samples and its queries."""
        cells, labels = self._assign_cells(X.coordinates)
        order = np.argsort(labels, kind="stable")
        queries = np.split(order, np.cumsum(np.bincount(labels))[:-1])

        def run_cells(chunk: slice) -> HostArray:
            selected = np.empty((chunk.stop - chunk.start, self._size), np.intp)
            multiscale.compile_node_selection()(
                self._nodes, self._boxes, cells[chunk], selected
            )
            return np.concatenate(
                [
                    task(*self._factor_summary(operator, nodes[nodes >= 0]), own)
                    for nodes, own in zip(selected, queries[chunk], strict=True)
                ]
            )

        results = np.concatenate(
            list(
                operator.backend.map(
                    run_cells, split_range(len(cells), _CELLS_PER_TASK)
                )
            )
        )
        out = np.empty_like(results)
        out[order] = results
        return out

    def _factor_summary(
        self, operator: MatrixFreeOperator, nodes: Index
    ) -> tuple[KrigingFactor, Index]:
        indices, ridge = self._nodes[nodes, 1], 1 / self._boxes[nodes, -1]
        points = operator.load_points(indices)
        matrix = operator.compute_tile(points, points)
        add_to_diagonal(matrix, ridge)
        return KrigingFactor.from_matrix(
            operator.backend,
            matrix.copy,
            matrix.diagonal(),
            ridge,
            self._basis[indices],
        ), indices

    def _assign_cells(self, points: HostArray) -> tuple[HostArray, Index]:
        """Return the corners of the cells that hold points, and each point's cell."""
        if (tree := self._search_tree) is None:
            return np.hstack([points, points]), np.arange(len(points))
        dimension = points.shape[1]
        radii = np.full(dimension, _ROOT_SIZE * (tree.maxes - tree.mins).max() or 1.0)
        # The offset keeps the cuts off the rows of a regular grid.
        centers = (tree.mins - radii * np.pi / 1e4)[None]
        pending, owners = np.arange(len(points)), np.zeros(len(points), np.intp)
        cells: list[HostArray] = []
        labels, cell_count = np.empty(len(points), np.intp), 0
        for depth in range(depth_limit := dimension * _MAX_HALVINGS):
            distances = tree.query(centers, [self._ball_count])[0][:, 0]
            is_split = (distances < np.linalg.norm(radii)) & (depth + 1 < depth_limit)
            cells.append(np.hstack([centers - radii, centers + radii])[~is_split])
            is_done = ~is_split[owners]
            labels[pending[is_done]] = (
                cell_count + (np.cumsum(~is_split) - 1)[owners[is_done]]
            )
            cell_count += len(cells[-1])
            pending, owners, axis = (
                pending[~is_done],
                owners[~is_done],
                depth % dimension,
            )
            if not len(pending):
                break
            halves = 2 * owners + (points[pending, axis] > centers[owners, axis])
            is_occupied = np.bincount(halves) > 0
            owners, occupied = (
                (np.cumsum(is_occupied) - 1)[halves],
                np.flatnonzero(is_occupied),
            )
            radii[axis] /= 2
            centers = centers[occupied // 2]
            centers[:, axis] += radii[axis] * (2 * (occupied % 2) - 1)
        return np.concatenate(cells), labels
