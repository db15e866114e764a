"""``predict_gradient`` is the derivative of ``predict`` with respect to the input."""

import numpy as np
import pytest
from scipy import sparse

from sklearn_eigenpro import EigenProClassifier, EigenProRegressor, kernels

from ..reference import (
    PROFILES,
    assert_close,
    compute_kernel_matrix,
    make_regression_data,
)
from ..resources import without_numba


def compute_finite_differences(function, X, step=1e-5):
    shifts = step * np.eye(X.shape[1])
    derivatives = [
        (function(X + shift) - function(X - shift)) / (2 * step) for shift in shifts
    ]
    return np.stack(derivatives, axis=-1)


def assert_gradient_matches_finite_differences(
    backend, rng, kernel, n_features, n_outputs
):
    X, y = make_regression_data(rng, 90, n_features, n_outputs)
    X = X * np.geomspace(0.1, 3, n_features) + 1
    model = EigenProRegressor(kernel, backend=backend).fit(X[:80], 40 * y[:80])
    assert_close(
        model.predict_gradient(X[80:]),
        compute_finite_differences(model.predict, X[80:]),
        1e-5,
    )


@pytest.mark.parametrize("kernel", ["matern32", "laplacian", "cosine", "linear"])
def test_sparse_input_gradient_matches_dense(backend, rng, kernel):
    X, y = make_regression_data(rng, 90)
    X[:80][X[:80] < 0] = 0
    expected = EigenProRegressor(kernel).fit(X[:80], y[:80]).predict_gradient(X[80:])
    for X_train in (X[:80], sparse.csr_array(X[:80])):
        model = EigenProRegressor(kernel, backend=backend).fit(X_train, y[:80])
        assert_close(model.predict_gradient(sparse.csr_array(X[80:])), expected, 1e-7)


@without_numba
@pytest.mark.parametrize("kernel", [*PROFILES, "linear", "cosine", "poly", "sigmoid"])
def test_gradient_of_each_kernel_matches_finite_differences(backend, rng, kernel):
    assert_gradient_matches_finite_differences(backend, rng, kernel, 18, 2)


@pytest.mark.parametrize(("n_features", "n_outputs"), [(18, 2), (3, None)])
@pytest.mark.parametrize("kernel", ["laplace", "gaussian", "laplacian", "poly"])
def test_gradient_of_each_shape_matches_finite_differences(
    backend, rng, kernel, n_features, n_outputs
):
    assert_gradient_matches_finite_differences(
        backend, rng, kernel, n_features, n_outputs
    )


class MixtureKernel(kernels.DistanceKernel):
    def profile(self, t):
        return 2.0**-t + (1 + t / 4) ** -2 - np.tanh(np.minimum(t, 3)) / 100


@pytest.mark.parametrize(
    "parameters",
    [
        {"bandwidth": [1, 2, np.inf, 4]},
        {"n_centers": 20},
        {"kernel": MixtureKernel(2.0)},
    ],
)
def test_classifier_gradient_matches_finite_differences_of_decision_function(
    backend, rng, parameters
):
    X, y = make_regression_data(rng)
    model = EigenProClassifier(**parameters, backend=backend)
    model.fit(X[9:], np.digitize(y[9:], [-0.5, 0.5]))
    expected = compute_finite_differences(model.decision_function, X[:9])
    assert_close(model.predict_gradient(X[:9]), expected, 1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("kernel", ["laplace", "laplacian", "matern32"])
def test_gradient_at_training_samples_is_mean_of_one_sided_derivatives(
    backend, rng, kernel, dtype
):
    X, y = make_regression_data(rng, 60)
    model = EigenProRegressor(kernel, dtype=dtype, backend=backend).fit(X, y)
    expected = compute_finite_differences(
        EigenProRegressor(kernel).fit(X, y).predict, X
    )
    assert_close(model.predict_gradient(X), expected, 2e-3)


class SquaredFeaturesKernel(kernels.Laplace):
    def transform(self, rows, origin, xp):
        return rows**2


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (compute_kernel_matrix, "formula"),
        ("precomputed", "formula"),
        (SquaredFeaturesKernel(), "pull_back"),
    ],
)
def test_kernel_without_gradient_raises_value_error(rng, kernel, message):
    X, y = make_regression_data(rng, 30)
    K = compute_kernel_matrix(X, X)
    with pytest.raises(ValueError, match=message):
        EigenProRegressor(kernel).fit(K, y).predict_gradient(K)


def test_gradient_near_training_samples_is_independent_of_the_batch(rng):
    X, y = make_regression_data(rng, 3200, 20)
    model = EigenProRegressor(solver="block", random_state=0).fit(X, y)
    queries = X[:257] + 1e-6 * rng.standard_normal((257, 20))
    assert model.dtype_ == np.float32
    assert_close(
        model.predict_gradient(queries)[:256],
        model.predict_gradient(queries[:256]),
        1e-6,
    )


def test_oversized_gradient_raises_value_error(rng):
    model = EigenProRegressor().fit(*make_regression_data(rng, 30, 8, outputs=3000))
    with pytest.raises(ValueError, match=r"requires 1920GB.*smaller batches"):
        model.predict_gradient(np.broadcast_to(np.ones(8), (10**7, 8)))
