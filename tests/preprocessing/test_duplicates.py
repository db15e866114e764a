"""Samples with identical features are merged before the solve."""

import numpy as np
import pytest
from scipy import sparse

from sklearn_eigenpro import KernelInterpolator

from ..reference import assert_close, make_regression_data


@pytest.mark.parametrize("solver", ["direct", "block", "eigenpro"])
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("n_features", [2, 70])
def test_duplicate_samples_are_merged_and_interpolated(
    rng, solver, container, n_features
):
    X, y = make_regression_data(rng, 30, n_features)
    X[:, 0] = 0.0
    duplicate_indices = rng.integers(0, 30, 45)
    X, y = (
        np.vstack([X, X[duplicate_indices]]),
        np.concatenate([y, y[duplicate_indices]]),
    )
    X[30:, 0] = -0.0
    model = KernelInterpolator(
        bandwidth=0.05 * n_features, solver=solver, max_iter=5000
    ).fit(container(X), y)
    np.testing.assert_array_equal(model.support_, np.arange(30))
    assert_close(model.predict(X), y, 1e-5)


@pytest.mark.parametrize("solver", ["direct", "block"])
def test_conflicting_duplicates_warn_and_predict_weighted_mean(solver):
    X, y = [[0], [1], [1], [2], [2], [1]], [5, 0, 4, 7, 7, 4]
    with pytest.warns(UserWarning, match="3 samples repeat") as records:
        model = KernelInterpolator(solver=solver).fit(X, y, [1, 6, 1, 1, 1, 1])
    assert len(records) == 1
    assert_close(model.predict([[0], [1], [2]]), np.array([5, 1, 7]), 1e-5)


def test_samples_differing_only_in_infinite_bandwidth_feature_are_merged():
    model = KernelInterpolator(bandwidth=[1, np.inf]).fit(
        [[0, 1], [0, 2], [1, 1]], [3, 3, 5]
    )
    assert list(model.support_) == [0, 2]
