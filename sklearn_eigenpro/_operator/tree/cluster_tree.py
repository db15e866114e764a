"""A tree of bounding boxes, and the interaction lists of pairs of boxes."""

import copy
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np

from ..._arrays import HostArray, Index, split_range
lazy from ...backends.cpu import cell_loops

_SEPARATION_RATIO = 0.9
"""A box is well separated at a distance of at least this times its longest side."""

_LEAF_SIZES = {1: 48, 2: 48, 3: 90}
_MIN_RELATIVE_RADIUS = 1e-7
_PAIR_CHUNK_SIZE = 2**15


class ClusterTree:
    """A k-d tree whose cells are bisected along their longest side.

    A box bounds the points of a cell. Boxes are in breadth-first order, so siblings are
    consecutive. ``ranges[b]`` is the (start, stop) range of box b in ``points``, which
    has shape (3, n_points) with leading rows of zeros below three dimensions.
    ``leaf_size_factor`` scales the maximum leaf size.
    """

    shape_labels: Index | None = None
    """For a tree of whole cells, labels that are equal for congruent boxes."""

    def __init__(self, points: HostArray, leaf_size_factor: float = 1) -> None:
        n_points, self.dimension = points.shape
        leaf_size = int(leaf_size_factor * _LEAF_SIZES[self.dimension])
        self.points, order = np.zeros((3, n_points)), np.arange(n_points)[None]
        self.points[3 - self.dimension :] = points.T
        low, high = self.points.min(axis=1), self.points.max(axis=1)
        count, capacity = -1, n_points // leaf_size + 1
        while count < 0:
            capacity *= 8
            boxes, cells = np.zeros((capacity, 5), np.intp), np.empty((capacity, 6))
            boxes[0, 1], cells[0] = (
                n_points,
                np.append(low / 2 + high / 2, high / 2 - low / 2),
            )
            count = cell_loops.compile_bisection()(
                self.points, order, leaf_size, boxes, cells
            )
        self.order: Index = order[0]
        """The permutation of the points that makes each box a contiguous range."""
        self.ranges = boxes[:count, :2].copy()
        self.first_child, depths, self._halvings = boxes[:count, 2:].T.copy()
        self.is_leaf, self._cells = self.first_child < 0, cells[:count].copy()
        self.levels = list(
            starmap(slice, pairwise(np.append(0, np.bincount(depths).cumsum())))
        )
        low, high = (
            self.reduce_boxes(reduction, self.points.T)
            for reduction in (np.minimum, np.maximum)
        )
        self._set_boxes((low + high) / 2, (high - low) / 2)

    def __len__(self) -> int:
        return len(self.order)

    def expand_to_cells(self) -> ClusterTree:
        """Return the tree whose boxes are whole cells, so that many are congruent."""
        # Distant outliers could put the other points below the cells' resolution.
        centers, radii = np.hsplit(self._cells, 2)
        if (
            radii.max(axis=1) < _MIN_RELATIVE_RADIUS * abs(centers).max(axis=1)
        ).any() or not radii.any():
            return self
        other = copy.copy(self)
        other._set_boxes(centers.copy(), radii.copy())
        other.shape_labels = self._halvings
        return other

    def _set_boxes(self, centers: HostArray, radii: HostArray) -> None:
        self.centers, self.radii = centers, radii
        self.far_distance = 2 * _SEPARATION_RATIO * radii.max(axis=1)
        """The distance from which each box is well separated."""

    def reduce_boxes(self, reduction: np.ufunc, values: HostArray) -> HostArray:
        """Return the minimum or maximum of the points' ``values`` in each box."""
        bounds = np.empty((len(self.ranges), *values.shape[1:]), values.dtype)
        leaves = np.flatnonzero(self.is_leaf)
        leaves = leaves[np.argsort(self.ranges[leaves, 0])]
        bounds[leaves] = reduction.reduceat(values.T, self.ranges[leaves, 0], axis=-1).T
        for level in self.levels[::-1]:
            parents = level.start + np.flatnonzero(~self.is_leaf[level])
            children = self.first_child[parents]
            bounds[parents] = reduction(bounds[children], bounds[children + 1])
        return bounds


class InteractionLists(NamedTuple):
    """The source ranges of each target range, in CSR format.

    Target range r interacts with ``indices[indptr[r] : indptr[r + 1]]``. Range 2b
    holds the points of box b, and range 2b + 1 its far-field proxy points.
    """

    indptr: Index
    indices: Index

    @classmethod
    def from_trees(cls, targets: ClusterTree, sources: ClusterTree) -> InteractionLists:
        """Return all interactions between two trees."""
        return cls._traverse_pairs(np.zeros((2, 1), np.intp), targets, sources)

    @classmethod
    def from_distinct_leaves(cls, tree: ClusterTree) -> InteractionLists:
        """Return the interactions between distinct leaves of a tree, each pair once."""
        siblings = tree.first_child[~tree.is_leaf] + np.arange(2)[:, None]
        return cls._traverse_pairs(siblings, tree, tree)

    @classmethod
    def from_same_leaf(cls, tree: ClusterTree) -> InteractionLists:
        """Return the interaction of each leaf with itself."""
        return cls._from_pairs(np.tile(2 * np.flatnonzero(tree.is_leaf), (2, 1)), tree)

    def list_pairs(self) -> Index:
        """Return the target and the source range of each entry, as two rows."""
        return np.stack(
            [
                np.repeat(np.arange(len(self.indptr) - 1), np.diff(self.indptr)),
                self.indices,
            ]
        )

    def remove_entries(self, entries: Index) -> InteractionLists:
        is_kept = np.ones(len(self.indices), bool)
        is_kept[entries] = False
        return InteractionLists(
            np.append(0, is_kept.cumsum())[self.indptr], self.indices[is_kept]
        )

    @classmethod
    def _traverse_pairs(
        cls, root_pairs: Index, targets: ClusterTree, sources: ClusterTree
    ) -> InteractionLists:
        """Traverse both trees until each box of a pair is well separated or a leaf."""
        pending, accepted = [root_pairs], []
        while pending:
            t, s = pairs = pending.pop()
            gaps = abs(targets.centers.take(t, 0) - sources.centers.take(s, 0))
            gaps -= targets.radii.take(t, 0) + sources.radii.take(s, 0)
            distance = np.sqrt(np.einsum("ij,ij->i", gaps.clip(0, out=gaps), gaps))
            far_distance = np.stack([targets.far_distance[t], sources.far_distance[s]])
            is_far = distance >= far_distance
            splits = ~(is_far | np.stack([targets.is_leaf[t], sources.is_leaf[s]]))
            accepted.append((2 * pairs + is_far).compress(~splits.any(axis=0), axis=1))

            # split the larger box
            splits[0] &= ~splits[1] | (far_distance[0] >= far_distance[1])
            splits[1] &= ~splits[0]
            child_pairs = []
            for side, tree in enumerate((targets, sources)):
                for child in (0, 1):
                    child_pairs.append(children := pairs.compress(splits[side], axis=1))
                    children[side] = tree.first_child[children[side]] + child
            pairs = np.hstack(child_pairs)
            pending += [
                pairs[:, chunk] for chunk in split_range(len(pairs.T), _PAIR_CHUNK_SIZE)
            ]
        return cls._from_pairs(np.hstack(accepted), targets)

    @classmethod
    def _from_pairs(cls, pairs: Index, targets: ClusterTree) -> InteractionLists:
        """Convert (target, source) range indices of shape (2, n_pairs) to CSR."""
        target_ranges, source_ranges = pairs
        counts = np.bincount(target_ranges + 1, minlength=2 * len(targets.ranges) + 1)
        return cls(counts.cumsum(), source_ranges[np.argsort(target_ranges)])
