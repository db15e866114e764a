"""Default and per-feature bandwidths, and their relation to ``gamma``."""

import numpy as np
import pytest
from scipy import sparse

from sklearn_eigenpro import EigenProRegressor, kernels

from ..reference import assert_close, make_regression_data


def test_bandwidth_defaults_and_gamma_options_match_formulas(rng):
    X, y = make_regression_data(rng)
    X = X * [1, 2, 3, 4] + [0, 5, 0, 0]
    rms_distance = np.sqrt(((X[:, None] - X) ** 2).sum(axis=2).mean())

    def fit_bandwidth(*kernel, **parameters):
        return EigenProRegressor(*kernel, **parameters).fit(X, y).bandwidth_

    assert fit_bandwidth() == pytest.approx(rms_distance)
    assert fit_bandwidth("gaussian") == pytest.approx(rms_distance / 2)
    assert fit_bandwidth("laplacian") == pytest.approx(2**0.5 * X.std(axis=0).sum())
    assert fit_bandwidth("rbf", gamma="scale") == pytest.approx(
        (4 * X.var() / 2) ** 0.5
    )
    assert fit_bandwidth("rbf", gamma="auto") == pytest.approx(2**0.5)
    assert fit_bandwidth("poly") is None


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_per_feature_bandwidth_is_equivalent_to_scaling_features(
    backend, rng, container
):
    X, y = make_regression_data(rng)
    model = EigenProRegressor(bandwidth=[1, 2, np.inf, 4], backend=backend).fit(
        container(X), y
    )
    X_scaled = X[:, [0, 1, 3]] / [1, 2, 4]
    assert_close(
        model.predict(container(X)),
        EigenProRegressor(bandwidth=1).fit(X_scaled, y).predict(X_scaled),
    )


def test_bandwidth_list_on_binary_features_matches_scalar(rng):
    X, y = rng.integers(0, 2, (50, 32)), rng.random(50)
    expected = EigenProRegressor("laplacian", bandwidth=5).fit(X, y).predict(1 - X)
    model = EigenProRegressor(kernels.Laplacian([5] * 32)).fit(X, y)
    assert_close(model.predict(1 - X), expected)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(
    ("outlier_indices", "outlier_value"),
    [([7], 1e6), ([0], 1e12), ([300], -1e200), (range(0, 600, 25), -9999), ([5], 300)],
)
def test_default_bandwidth_ignores_outliers(
    backend, rng, container, outlier_indices, outlier_value
):
    X, y = make_regression_data(rng, 700)
    X_corrupted, inlier_indices = (
        X[:600].copy(),
        np.setdiff1d(np.arange(600), outlier_indices),
    )
    X_corrupted[outlier_indices, 2] = outlier_value
    model = EigenProRegressor("gaussian", backend=backend).fit(
        container(X_corrupted), y[:600]
    )
    inlier_model = EigenProRegressor("gaussian").fit(
        X[inlier_indices], y[inlier_indices]
    )
    assert model.bandwidth_ == pytest.approx(inlier_model.bandwidth_)
    assert model.score(X[600:], y[600:]) > inlier_model.score(X[600:], y[600:]) - 0.005


@pytest.mark.parametrize(
    "distribution", ["lognormal", "rare categories", "two clusters"]
)
def test_skewed_or_clustered_samples_are_not_treated_as_outliers(rng, distribution):
    X = {
        "lognormal": rng.lognormal(0, 1.5, (900, 3)),
        "rare categories": np.eye(9)[rng.geometric(0.6, 900).clip(0, 8)],
        "two clusters": rng.random((900, 2)) + 1e3 * (rng.random((900, 1)) < 0.3),
    }[distribution]
    model = EigenProRegressor().fit(X, X[:, 0])
    assert model.bandwidth_ == pytest.approx(np.sqrt(2 * X.var(axis=0).sum()))
