"""Validated samples, on the host."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from .._arrays import HostArray, Index, InputMatrix

type Task = Literal["regression", "multiclass", "multilabel"]
"""Classes are coded as -1 and +1. Two classes are "multilabel" with one column."""


@dataclass(frozen=True)
class Dataset:
    X: InputMatrix
    targets: HostArray
    """Of shape (n_samples, n_outputs)."""
    weights: HostArray
    task: Task = "regression"
    groups: Index | None = None
    """A non-negative label per sample. Samples of one group are left out together."""

    def exclude_samples(self, indices: Index) -> Dataset:
        """Return the dataset with zero weight at ``indices``. X is not copied."""
        weights = self.weights.copy()
        weights[indices] = 0
        return replace(self, weights=weights)

    @property
    def active_indices(self) -> Index:
        """The samples of positive weight."""
        return np.flatnonzero(self.weights)
