"""Named, callable and precomputed kernels match their formulas and scikit-learn."""

import warnings

import numpy as np
import pytest
from scipy import sparse
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, Matern, WhiteKernel
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import cross_val_predict

from sklearn_eigenpro import (
    EigenProRegressor,
    KernelInterpolator,
    kernels,
)

from ..reference import assert_close, compute_kernel_matrix, make_regression_data
from ..resources import without_numba

parametrize_solvers = pytest.mark.parametrize("solver", ["direct", "block"])


@pytest.mark.parametrize(("name", "distance"), [("laplace", 5), ("laplacian", 7)])
def test_laplace_uses_l2_distance_and_laplacian_uses_l1(name, distance):
    model = KernelInterpolator(name, bandwidth=1, fit_intercept=False).fit(
        [[0, 0]], [1]
    )
    assert model.predict([[3, 4]]) == pytest.approx([np.exp(-distance)])


@pytest.mark.parametrize(("solver", "tolerance"), [("direct", 1e-9), ("block", 1e-4)])
@pytest.mark.parametrize("input_type", ["dense", "weighted", "sparse"])
@pytest.mark.parametrize(
    "name", ["rbf", "laplacian", "linear", "poly", "polynomial", "cosine", "chi2"]
)
@without_numba
def test_predictions_match_kernel_ridge(
    backend, rng, name, input_type, solver, tolerance
):
    X, y = make_regression_data(rng, 160, 8, outputs=2)
    X = X.clip(0)
    weights = rng.uniform(0.1, 3, 120) if input_type == "weighted" else None
    X_input = sparse.csr_matrix(X) if input_type == "sparse" else X
    parameters = {"kernel": name, "alpha": 0.3, "gamma": 0.2, "degree": 2, "coef0": 0.5}
    kernel_ridge = KernelRidge(**parameters).fit(
        (X if name == "chi2" else X_input)[:120], y[:120], weights
    )
    model = EigenProRegressor(
        **parameters, fit_intercept=False, solver=solver, tol=1e-6, backend=backend
    )
    expected = kernel_ridge.predict(X if name == "chi2" else X_input)
    assert_close(
        model.fit(X_input[:120], y[:120], weights).predict(X_input), expected, tolerance
    )


def test_additive_chi2_matches_kernel_ridge(rng):
    X, y = make_regression_data(rng)
    with warnings.catch_warnings(action="ignore"):
        expected = KernelRidge(kernel="additive_chi2").fit(abs(X), y).predict(abs(X))
    model = EigenProRegressor("additive_chi2", alpha=1, fit_intercept=False)
    assert_close(model.fit(abs(X), y).predict(abs(X)), expected, 1e-7)


@parametrize_solvers
def test_rbf_gamma_matches_gaussian_process_length_scale(rng, solver):
    X, y = make_regression_data(rng)
    gaussian_process = GaussianProcessRegressor(
        RBF(2.0), alpha=0.01, optimizer=None
    ).fit(X, y)
    model = EigenProRegressor(
        "rbf", gamma=1 / 8, fit_intercept=False, solver=solver, tol=1e-8
    )
    assert_close(
        model.fit(X, y).predict(X + 0.1), gaussian_process.predict(X + 0.1), 1e-6
    )


@parametrize_solvers
def test_white_kernel_matches_gaussian_process_regressor(backend, rng, solver):
    X, y = make_regression_data(rng)
    X[1] = X[0]
    kernel = 2.0 * Matern([1, 2, 3, 4]) + WhiteKernel(0.3)
    gaussian_process = GaussianProcessRegressor(kernel, alpha=0, optimizer=None).fit(
        X, y
    )
    model = KernelInterpolator(
        kernel, fit_intercept=False, solver=solver, backend=backend
    )
    model.fit(X, y)
    assert_close(model.predict(X), gaussian_process.predict(X), 1e-5)


def test_cross_validation_slices_precomputed_kernel(rng):
    X, y = make_regression_data(rng)
    X[7] = X[3]
    expected = cross_val_predict(EigenProRegressor(bandwidth=1), X, y)
    assert_close(
        cross_val_predict(
            EigenProRegressor("precomputed"), compute_kernel_matrix(X, X), y
        ),
        expected,
    )


def test_early_stopping_supports_precomputed_kernel(rng):
    X, y = make_regression_data(rng)
    model = EigenProRegressor("precomputed", early_stopping=True, random_state=0)
    validation_indices = np.setdiff1d(
        np.arange(200), model.fit(compute_kernel_matrix(X, X), y).support_
    )
    mse = np.mean(
        (
            model.predict(compute_kernel_matrix(X[validation_indices], X))
            - y[validation_indices]
        )
        ** 2
    )
    assert model.history_["val_mse"][model.best_epoch_ - 1] == pytest.approx(mse)


def test_callable_and_kernel_object_match_named_kernel(backend, rng):
    X, y = make_regression_data(rng)
    expected = EigenProRegressor("rbf", gamma=0.5).fit(X, y).predict(X)
    for model in (
        EigenProRegressor(rbf_kernel, kernel_params={"gamma": 0.5}, backend=backend),
        EigenProRegressor(kernels.Gaussian(1.0), backend=backend),
    ):
        assert_close(model.fit(X, y).predict(X), expected)


class RationalQuadratic(kernels.DistanceKernel):
    def profile(self, t):
        return (1 + t / 4) ** -2


def test_custom_distance_kernel_matches_precomputed_kernel(backend, rng):
    X, y = make_regression_data(rng)
    model = EigenProRegressor(
        RationalQuadratic(2.0), solver="block", tol=1e-7, backend=backend
    )
    K = (1 + ((X[:, None] - X) ** 2).sum(axis=2) / 16) ** -2
    assert_close(RationalQuadratic(2.0)(X), K)
    assert_close(
        model.fit(X, y).predict(X),
        EigenProRegressor("precomputed").fit(K, y).predict(K),
        1e-5,
    )


def test_set_params_after_fit_does_not_change_predictions(rng):
    X, y = make_regression_data(rng)
    expected = EigenProRegressor("poly").fit(X, y).predict(X)
    model = EigenProRegressor("poly").fit(X, y).set_params(kernel="rbf", degree=1)
    assert_close(model.predict(X), expected)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"bandwidth": 1, "gamma": 1}, "only one"),
        ({"bandwidth": [1, 2]}, "4 of them"),
        ({"bandwidth": 0}, "positive number"),
        ({"kernel": "linear", "bandwidth": 2}, "would ignore bandwidth"),
        ({"kernel": "rbf", "kernel_params": {"gamma": 1}}, "would ignore"),
        ({"kernel": "precomputed"}, "square"),
        ({"kernel": lambda x, z: x @ z}, "pairwise_kernels"),
        ({"kernel": lambda x, z: np.exp(-np.sum((x - z) ** 2))}, "pairwise_kernels"),
        ({"kernel": lambda X, Z: Z @ X.T}, "returned shape"),
        ({"kernel": lambda X, Z: np.nan * X @ Z.T}, "NaN"),
        ({"kernel": lambda X, Z: X @ Z.T + X[:, :1]}, "not symmetric"),
    ],
)
def test_invalid_kernel_parameters_raise_value_error(rng, parameters, message):
    with pytest.raises(ValueError, match=message):
        EigenProRegressor(**parameters).fit(*make_regression_data(rng))


def test_kernel_call_with_mismatched_feature_counts_raises_value_error():
    with pytest.raises(ValueError, match="X has 1 features and Z has 3"):
        kernels.Laplace()([[1]], [[1, 2, 3]])


def test_asymmetric_precomputed_kernel_raises_value_error(rng):
    with pytest.raises(ValueError, match="not symmetric"):
        EigenProRegressor("precomputed").fit(rng.random((9, 9)), rng.random(9))


class FirstThreeFeaturesKernel(kernels.Laplace):
    def transform(self, rows, origin, xp):
        return super().transform(rows, origin, xp)[:, :3]


@pytest.mark.parametrize("solver", ["direct", "block"])
def test_kernel_transform_can_change_feature_count(backend, rng, solver):
    X, y = make_regression_data(rng, 700, 400)
    model = EigenProRegressor(
        FirstThreeFeaturesKernel(), solver=solver, tol=1e-6, backend=backend
    )
    expected = EigenProRegressor(bandwidth=1).fit(X[:, :3], y).predict(X[:, :3])
    assert_close(model.fit(X, y).predict(X), expected, 1e-4)


def test_setting_nested_kernel_parameter_after_fit_does_not_change_predictions(rng):
    X, y = make_regression_data(rng)
    expected = EigenProRegressor(RBF(0.2)).fit(X, y).predict(X + 0.1)
    model = EigenProRegressor(RBF(0.2)).fit(X, y).set_params(kernel__length_scale=5)
    assert_close(model.predict(X + 0.1), expected)


class ScaledByMetric(kernels.Laplace):
    @property
    def metric(self):
        return lambda rows, origin, xp: 1e13 * rows


class ScaledByEmbed(kernels.Laplace):
    def embed(self, rows, origin, dtype, xp):
        return super().embed(1e13 * rows, 1e13 * origin, dtype, xp)


class ScaledByTransform(kernels.Laplace):
    metric = "a label of the user's"

    def __init__(self):
        self.module = np  # which cannot be deep-copied

    def transform(self, rows, origin, xp):
        return 1e13 * rows


@pytest.mark.parametrize("family", [ScaledByMetric, ScaledByEmbed, ScaledByTransform])
def test_subclass_can_replace_the_transform(rng, family):
    X, y = make_regression_data(rng, 60)
    model = EigenProRegressor(family()).fit(X / 1e13, y)
    expected = EigenProRegressor(kernels.Laplace()).fit(X, y)
    assert_close(model.predict(X / 2e13, True)[0], expected.predict(X / 2), 1e-8)
    assert np.isfinite(model.predict_interval(X / 2e13)).all()


@pytest.mark.parametrize("bandwidth", [0, np.ones(2)])
def test_invalid_bandwidth_of_a_kernel_object_raises_value_error(rng, bandwidth):
    with pytest.raises(ValueError, match="'bandwidth' parameter"):
        EigenProRegressor(kernels.Laplace(bandwidth)).fit(*make_regression_data(rng))
