"""The training samples as the solvers take them: distinct, weighted and normalized."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from .._arrays import HostArray, Index
from .dataset import Dataset

_ROUNDING_VARIANCE = 1e-24  # of normalized targets


@dataclass(frozen=True)
class TrainingSet:
    """Samples of zero weight are dropped, and each set of duplicates is merged.

    A merged sample has the total weight and the weighted mean target. That leaves
    the fitted function unchanged, and keeps the matrix nonsingular when alpha is 0.
    """

    active_indices: Index
    """The rows of X with positive weight."""
    support: Index
    """The first row of X in each set of duplicates."""
    positions: Index
    """For each active row, its position in ``support``."""
    weights: HostArray
    targets: HostArray
    """(y - trend) / scale, so that float32 neither overflows nor underflows."""
    scale: HostArray
    scatter: HostArray
    """The weighted sum of squared deviations from ``targets`` within each set."""

    @classmethod
    def from_dataset(
        cls, dataset: Dataset, first_occurrences: Index, trend_values: HostArray
    ) -> TrainingSet:
        """Subtract the trend, normalize, and merge the duplicates."""
        active = dataset.active_indices
        weights, y = dataset.weights[active], dataset.targets[active]
        targets = y - trend_values
        scale = abs(targets).max(axis=0)
        scale[scale == 0] = 1
        targets /= scale

        is_first = first_occurrences == np.arange(len(active))
        # Without duplicates or zero weights, the three index arrays share memory.
        support = active
        positions = active if len(active) == len(dataset.weights) else first_occurrences
        scatter = np.broadcast_to(0.0, targets.shape)
        if not is_first.all():
            support = active[is_first]
            positions = (np.cumsum(is_first) - 1)[first_occurrences]
            deviations = targets - targets[first_occurrences]
            shifts, totals = average_by_label(deviations, positions, weights)
            squares = (deviations - shifts[positions]) ** 2
            scatter = average_by_label(squares, positions, weights)[0] * totals[:, None]
            targets, weights = targets[is_first] + shifts, totals
        return cls(active, support, positions, weights, targets, scale, scatter)

    @property
    def has_duplicates(self) -> bool:
        return len(self.support) < len(self.active_indices)

    @property
    def conflict_count(self) -> int:
        """The number of samples that have a duplicate with a different target."""
        has_conflict = self.scatter.max(axis=1) > _ROUNDING_VARIANCE * self.weights
        return int(has_conflict[self.positions].sum())


def average_by_label(
    values: HostArray, labels: Index, weights: HostArray
) -> tuple[HostArray, HostArray]:
    """Return the weighted mean row of ``values``, and the total weight, per label."""
    totals = np.bincount(labels, weights)
    averaging = sparse.csr_array(
        (weights / totals[labels], (labels, np.arange(len(labels))))
    )
    return averaging @ values, totals


def cap_largest_weight(weights: HostArray, max_ratio: float = 1) -> HostArray:
    """Limit the largest weight to ``max_ratio`` times the sum of the others.

    A huge weight pins the model at one sample. It should not also set statistics of
    the whole training set, such as the spread of the features.
    """
    largest = weights.max(initial=0)
    others = weights[weights < largest].sum()
    if 0 < max_ratio * others < largest and np.count_nonzero(weights == largest) == 1:
        return np.minimum(
            weights, max(max_ratio * others, weights[weights < largest].max())
        )
    return weights
