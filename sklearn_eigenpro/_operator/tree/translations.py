"""Far-field interactions that share a kernel matrix, and so become matrix products.

In a tree of whole cells, pairs of boxes with equal shapes and an equal offset have the
same kernel between their grids. A multiplication by BLAS costs a small fraction of
evaluating an entry, so grids then pay even for boxes with fewer points than nodes.
"""

from typing import NamedTuple

import numpy as np

from ..._arrays import HostArray, Index
from .cluster_tree import ClusterTree, InteractionLists

# In units of evaluating one entry: applying it in both directions, and moving a node.
_PRODUCT_COST, _NODE_COST = 0.045, 1.0
_MAX_MATRIX_ENTRIES = 2**23
_MAX_OFFSET = 2**11  # in radii, so that a key fits in 64 bits


class TranslationGroups(NamedTuple):
    """Pairs of well-separated boxes, sorted by their group."""

    entries: Index
    """Each pair's position in the interaction lists."""
    boxes: Index
    """Of shape (2, n_pairs)."""
    labels: Index

    @classmethod
    def from_lists(
        cls, lists: InteractionLists, tree: ClusterTree
    ) -> TranslationGroups:
        pairs, shapes = lists.list_pairs(), tree.shape_labels
        if shapes is None:
            return cls(pairs[0, :0], pairs[:, :0], pairs[0, :0])
        entries = np.flatnonzero(pairs[0] & pairs[1] & 1)
        boxes = pairs.take(entries, axis=1) // 2
        # The larger box comes first, so that both directions fall in one group.
        boxes = np.where(shapes[boxes[0]] > shapes[boxes[1]], boxes[::-1], boxes)
        offsets = tree.centers.take(boxes[0], axis=0) - tree.centers.take(
            boxes[1], axis=0
        )
        offsets = np.rint(offsets / tree.radii.take(boxes[1], axis=0).clip(1e-300))
        keys = offsets.clip(-_MAX_OFFSET, _MAX_OFFSET).astype(np.intp) @ (
            2 * _MAX_OFFSET
        ) ** np.arange(3)
        first, second = shapes[boxes]
        is_reversed = (first == second) & (keys < 0)
        boxes, keys = (
            np.where(is_reversed, boxes[::-1], boxes),
            np.where(is_reversed, -keys, keys),
        )
        keys = keys * 2**24 + first * 2**12 + second
        order = np.flatnonzero(abs(offsets).max(axis=1, initial=0) < _MAX_OFFSET)
        order = order[np.argsort(keys[order])]
        return cls(
            entries[order],
            boxes.take(order, axis=1),
            np.cumsum(np.diff(keys[order], prepend=0) != 0),
        )

    def select_profitable(
        self, point_counts: Index, grid_sizes: Index, output_count: int
    ) -> TranslationGroups:
        """Return the pairs for which a shared matrix is cheaper than evaluating."""
        sizes, proxies = (
            grid_sizes[self.boxes],
            np.minimum(point_counts, grid_sizes)[self.boxes],
        )
        entries = sizes[0] * sizes[1]
        gains = proxies[0] * proxies[1] * (
            1 + (output_count - 1) / 6
        ) - output_count * (
            _PRODUCT_COST * entries + _NODE_COST * (sizes[0] + sizes[1])
        )
        group_gains = np.bincount(self.labels, gains.clip(0))[self.labels]
        kept = np.flatnonzero(
            (gains > 0) & (group_gains > entries) & (entries <= _MAX_MATRIX_ENTRIES)
        )
        return TranslationGroups(
            self.entries[kept], self.boxes.take(kept, axis=1), self.labels[kept]
        )

    def describe_groups(self, grid_sizes: Index) -> HostArray:
        """Return each group's range of pairs and grid sizes, the costliest first."""
        starts = np.flatnonzero(np.diff(self.labels, prepend=-1))
        stops = np.append(starts, len(self.labels))[1:]
        sizes = grid_sizes[self.boxes[:, starts]]
        costs = sizes.prod(axis=0) * (1 + _PRODUCT_COST * (stops - starts))
        return np.column_stack([starts, stops, *sizes])[np.argsort(-costs)]
