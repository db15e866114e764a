"""A coarse-to-fine ordering of a tree's points, in which earlier points screen well."""

import numpy as np

from ..._arrays import Index
from .cluster_tree import ClusterTree
lazy from ...backends.cpu import ordering

_DENSITY_RATIO = 2  # between consecutive levels


class MaximinOrdering:
    """Each point is nearly the farthest from its predecessors.

    So they surround it even at the edge of a cluster. Indices are in the tree's order.
    """

    def __init__(self, tree: ClusterTree) -> None:
        self._geometry = (
            tree.points,
            np.column_stack([tree.ranges, tree.first_child]),
            np.hstack([tree.centers, tree.radii]),
        )
        self.ranks = np.empty(len(tree), np.intp)
        ordering.compile_maximin_ranks()(
            *self._geometry, _DENSITY_RATIO ** (-2 / tree.dimension), self.ranks
        )
        self._min_ranks = tree.reduce_boxes(np.minimum, self.ranks)

    def find_predecessors(self, rows: slice, count: int) -> Index:
        """Return each point's nearest predecessors, in order and padded with -1."""
        out = np.empty((rows.stop - rows.start, count), np.intp)
        ordering.compile_predecessor_search()(
            *self._geometry, self.ranks, self._min_ranks, rows.start, out
        )
        return out
