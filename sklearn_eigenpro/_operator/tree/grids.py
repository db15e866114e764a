"""The Chebyshev grids of a tree's boxes, and the upward and downward passes."""

import numpy as np

from ..._arrays import HostArray, Index, split_range
from ...backends import Backend
from ...backends._formula import MAX_CHEBYSHEV_ORDER
from .cluster_tree import ClusterTree

# Large boxes are few and dominate the error, so they get extra decimal digits of
# precision per tenfold increase in points.
_EXTRA_PRECISION_PER_DECADE = 0.8
_CONVERGENCE_FACTOR = 0.7  # measured; the worst-case position gives 0.43
_REFERENCE_BOX_SIZE = 100
_MIN_TASK_SIZE = 2000  # points


def choose_orders(tree: ClusterTree, log_precision: float) -> Index:
    """Return each box's nodes per axis, for an error of about 10**-log_precision."""
    point_counts = np.diff(tree.ranges)[:, 0]
    if (labels := tree.shape_labels) is not None:  # congruent boxes need equal grids
        point_counts = (
            np.bincount(labels, point_counts**2.0)
            / np.bincount(labels, point_counts).clip(1)
        )[labels]
    extra_precision = _EXTRA_PRECISION_PER_DECADE * np.log10(
        np.maximum(point_counts / _REFERENCE_BOX_SIZE, 1)
    )
    # The convergence rate per node is the log of the Bernstein ellipse parameter at
    # the nearest well-separated point.
    ratios = tree.far_distance[:, None] / np.maximum(tree.radii, 1e-100)
    rates = _CONVERGENCE_FACTOR * np.arcsinh(
        np.where(tree.radii > 1e-100, ratios, np.inf)
    )
    orders = np.rint((log_precision + extra_precision)[:, None] / rates)
    return np.asarray(orders.clip(1, MAX_CHEBYSHEV_ORDER), np.intp)


class ChebyshevGrids:
    """A tree's points, followed by the Chebyshev nodes of its boxes.

    A box has a grid if that has fewer nodes than the box has points, or if it is among
    ``required_boxes``. ``ranges[2b]`` indexes the points of box b, and the next row its
    far-field proxy points: its nodes or its points, whichever are fewer.
    """

    def __init__(
        self,
        tree: ClusterTree,
        orders: Index,
        backend: Backend,
        required_boxes: Index | slice = slice(0),
    ) -> None:
        self.tree, self._backend, self._loops = tree, backend, backend.tree_loops()
        self._point_counts, self._orders = np.diff(tree.ranges)[:, 0], orders
        grid_sizes = orders.prod(axis=1)
        is_compressed = grid_sizes < self._point_counts
        self._has_grid = is_compressed.copy()
        self._has_grid[required_boxes] = True
        ends = len(tree) + np.cumsum(grid_sizes * self._has_grid)
        self.grid_starts = ends - grid_sizes
        self._proxy_ranges = np.where(
            is_compressed[:, None],
            np.column_stack([self.grid_starts, ends]),
            tree.ranges,
        )
        self.ranges = np.hstack([tree.ranges, self._proxy_ranges]).reshape(-1, 2)

        self.points = np.empty((3, ends[-1]))
        self.points[:, : len(tree)] = tree.points
        self._loops.fill_grid_nodes(
            self.points, *self._get_geometry(np.flatnonzero(self._has_grid))
        )

    def run_upward_pass(self, coef: HostArray) -> HostArray:
        """Return ``coef.T``, followed by the equivalent charges on each grid."""
        values = np.zeros((coef.shape[1], self.points.shape[1]))
        values[:, : len(coef)] = coef.T
        for level in self.tree.levels[::-1]:
            self._transfer_level(values, level, upward=True)
        return values

    def run_downward_pass(self, values: HostArray) -> HostArray:
        """Return the potentials at the points, plus those interpolated from grids."""
        for level in self.tree.levels:
            self._transfer_level(values, level, upward=False)
        return values[:, : len(self.tree)].T

    def _transfer_level(self, values: HostArray, level: slice, upward: bool) -> None:
        """Transfer the boxes of one level in parallel; their points are disjoint."""
        n_boxes = level.stop - level.start
        n_tasks = self._point_counts[level].sum() // _MIN_TASK_SIZE + 1
        chunks = split_range(
            n_boxes, -(-n_boxes // min(n_tasks, 4 * self._backend.hardware.workers))
        )
        box_ranges = [
            slice(level.start + p.start, level.start + p.stop) for p in chunks
        ]
        list(
            self._backend.map(
                lambda box_range: self._transfer_boxes(values, box_range, upward),
                box_ranges,
            )
        )

    def _transfer_boxes(
        self, values: HostArray, box_range: slice, upward: bool
    ) -> None:
        tree, has_grid = self.tree, self._has_grid[box_range]
        box_indices = box_range.start + np.flatnonzero(has_grid)
        child_ranges = np.zeros((len(box_indices), 2, 2), np.intp)
        child_ranges[:, 0] = tree.ranges[box_indices]
        is_parent = ~tree.is_leaf[box_indices]
        child_ranges[is_parent] = self._proxy_ranges[
            tree.first_child[box_indices[is_parent], None] + (0, 1)
        ]
        self._loops.transfer_values(
            self.points,
            values,
            *self._get_geometry(box_indices),
            child_ranges.reshape(-1, 4),
            upward,
        )

    def _get_geometry(self, box_indices: HostArray) -> list[HostArray]:
        """Return the grid offsets, centers, radii and orders of these boxes."""
        arrays = (
            self.grid_starts,
            self.tree.centers,
            self.tree.radii,
            self._orders,
        )
        return [array[box_indices] for array in arrays]
