"""Permutation importances of a fitted function."""

from collections.abc import Callable

import numpy as np

from .._arrays import HostArray, Index

_MAX_SAMPLE_SIZE, _MIN_SAMPLE_SIZE = 2000, 100
_MAX_EVALUATIONS = 30_000


def measure_permutation_changes(
    predict: Callable[[HostArray], HostArray],
    X: HostArray,
    indices: Index,
    sources: Index,
) -> HostArray:
    """Return the mean squared change of the predictions when a column is permuted.

    For an accurate model that equals the increase of the squared error on new samples.
    Features with the same entry in ``sources`` move together.
    The result has shape (n_columns, n_outputs).
    """
    rng, column_count = np.random.default_rng(0), int(sources.max()) + 1
    size = min(
        max(_MAX_EVALUATIONS // column_count, _MIN_SAMPLE_SIZE), _MAX_SAMPLE_SIZE
    )
    base, donors = (X[np.resize(rng.permutation(indices), size)] for _ in range(2))
    donors = donors[rng.permutation(size)]
    expected = predict(base).astype(float)
    changes = (
        predict(np.where(sources == j, donors, base)) - expected
        for j in range(column_count)
    )
    return np.array([np.mean(each.reshape(size, -1) ** 2, axis=0) for each in changes])
