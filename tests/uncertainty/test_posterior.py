"""Posterior standard deviations match those of a Gaussian process."""

import copy

import numpy as np
import pytest
from scipy import sparse
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, Matern, WhiteKernel

from sklearn_eigenpro import EigenProClassifier, EigenProRegressor, KernelInterpolator

from ..reference import assert_close, compute_kernel_matrix, make_regression_data
from ..resources import assert_peak_below


def compute_exact_std(model, X, y, X_new, weights=1.0):
    kernel = (model.kernel, model.bandwidth_)
    A = compute_kernel_matrix(X, X, *kernel) + model.alpha_ / weights * np.eye(len(X))
    K_cross, y = compute_kernel_matrix(X, X_new, *kernel), y - model.intercept_
    signal_variance = (y * np.linalg.solve(A, y)).mean(axis=0)
    variances = 1 - (K_cross * np.linalg.solve(A, K_cross)).sum(axis=0)
    return np.sqrt(np.multiply.outer(variances, signal_variance))


@pytest.mark.parametrize("noise_level", [0, 0.2])
@pytest.mark.parametrize("kernel", [RBF(1.5), Matern(2.0, nu=0.5)], ids=str)
def test_mean_and_std_match_gaussian_process_regressor(
    backend, rng, kernel, noise_level
):
    X, y = make_regression_data(rng, 150)
    kernel_parameters = {"kernel": "laplace" if isinstance(kernel, Matern) else "rbf"}
    parameters = kernel_parameters | {"bandwidth": kernel.length_scale}
    if noise_level:
        parameters = {"kernel": (kernel := kernel + WhiteKernel(noise_level))}
    model = EigenProRegressor(**parameters, fit_intercept=False, backend=backend).fit(
        X, y
    )
    signal_variance = y @ model.dual_coef_ / 150
    gaussian_process = GaussianProcessRegressor(
        signal_variance * kernel, alpha=signal_variance * 0.01, optimizer=None
    )
    expected = gaussian_process.fit(X, y).predict(X + 0.3, return_std=True)
    assert_close(np.array(model.predict(X + 0.3, True)), np.array(expected), 1e-8)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("copy_X", [True, False])
def test_std_matches_reference_with_weights_duplicates_and_multiple_outputs(
    rng, container, copy_X
):
    X, y = make_regression_data(rng, 80, outputs=2)
    y, counts = y * [1e-30, 1e30], rng.integers(1, 3, 80)
    X_repeated, y_repeated = X.repeat(counts, axis=0), y.repeat(counts, axis=0)
    model = EigenProRegressor(copy_X=copy_X).fit(container(X_repeated), y_repeated, 3.0)
    expected = compute_exact_std(model, X, y, X + 0.1, 3.0 * counts)
    np.testing.assert_allclose(model.predict(X + 0.1, True)[1], expected, 1e-7)


def test_interpolator_std_is_zero_only_at_training_samples(rng):
    X, y = make_regression_data(rng)
    model = KernelInterpolator().fit(X, y)
    assert (
        model.predict(X, True)[1].max()
        < 1e-5
        < 0.01
        < model.predict(X + 1, True)[1].min()
    )


@pytest.mark.parametrize(
    ("kernel", "n_features", "alpha", "max_median_ratio"),
    [
        ("laplace", 2, 0, 1.02),
        ("laplace", 12, 1, 1.05),
        ("matern52", 6, 0.01, 1.05),
        ("gaussian", 2, 0.01, 1.1),
        ("gaussian", 6, 1e-3, 1.25),
    ],
)
def test_local_std_is_tight_upper_bound_on_exact_std(
    local_approximation, rng, kernel, n_features, alpha, max_median_ratio
):
    X, y = make_regression_data(rng, 1600, n_features)
    X_new, weights = rng.standard_normal((70, n_features)), rng.uniform(0.5, 2, 1600)
    model = EigenProRegressor(kernel, alpha=alpha, solver="block", tol=1e-8)
    std = model.fit(X, y, weights).predict(X_new, True)[1]
    ratios = std / compute_exact_std(model, X, y, X_new, weights)
    assert ratios.min() > (0.99 if n_features <= 3 else 1 - 1e-6)
    assert 1 + 1e-9 < np.median(ratios) < max_median_ratio
    assert_close(model.predict(X_new[5:6], True)[1], std[5:6], 1e-6)


@pytest.mark.parametrize("n_features", [2, 30])
def test_predict_interval_stays_within_max_memory(rng, n_features):
    X, y = make_regression_data(rng, 1300, n_features)  # the kernel matrix is 14 MB
    model = EigenProRegressor(max_memory="8MB", tol=0.1).fit(X, y)

    def predict_interval_without_cache():
        copy.deepcopy(model).predict_interval(X[:400])

    assert_peak_below(8e6 + 3 * X.nbytes, predict_interval_without_cache)


def test_linear_kernel_uncertainty_is_invariant_to_feature_offset(rng):
    X, y = make_regression_data(rng)
    model, shifted_model = (
        EigenProRegressor("linear").fit(X + offset, y) for offset in (0, 1e9)
    )
    assert_close(
        shifted_model.predict(X + 1e9, True)[1], model.predict(X, True)[1], 1e-4
    )
    assert_close(
        shifted_model.predict_interval(X + 1e9)[0], model.predict_interval(X)[0], 1e-4
    )


def test_device_input_returns_device_output(cupy_backend, rng):
    X, y = make_regression_data(rng)
    X_device = cupy_backend.to_device(X + 0.1)
    regressor, classifier = (
        EigenProRegressor().fit(X, y),
        EigenProClassifier().fit(X, y > 0),
    )
    for method in (
        classifier.predict_proba,
        regressor.predict_gradient,
        lambda X_test: regressor.predict(X_test, True)[1],
        lambda X_test: regressor.predict_interval(X_test)[0],
    ):
        assert_close(method(X_device).get(), method(X + 0.1), 1e-8)


@pytest.mark.parametrize("n_samples", [1, 2, 30])
def test_constant_target_keeps_prior_variance(rng, n_samples):
    X = rng.standard_normal((n_samples, 2))
    model = EigenProRegressor().fit(X, np.full(n_samples, 3.0))
    std = model.predict(X[:1] + np.c_[[0, 1, 1000]], return_std=True)[1]
    assert std[0] < 0.1 < std[1] < std[2] == pytest.approx(1)
    lower, upper = model.predict_interval(X + 1)
    assert ((lower < 3) & (upper > 3)).all()
    classifier = EigenProClassifier().fit(X, np.zeros(n_samples))
    assert (classifier.predict_proba(X) == [[1]]).all()


def test_invalid_coverage_or_unsupported_kernel_raises_value_error(rng):
    X, y = make_regression_data(rng)
    with pytest.raises(ValueError, match="coverage"):
        EigenProRegressor().fit(X, y).predict_interval(X, np.nan)
    with pytest.raises(ValueError, match=r"k\(x, x\).*callable"):
        EigenProRegressor("precomputed").fit(X @ X.T, y).predict(X @ X.T, True)
    with pytest.raises(ValueError, match="no variances"):
        EigenProRegressor("sigmoid", gamma=1).fit(X, y).predict(X, True)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_linear_kernel_std_includes_intercept_variance(rng, container):
    X, y = rng.standard_normal((100, 3)) + 10, rng.standard_normal(100)
    X_new = np.array([np.zeros(3), X.mean(axis=0)])
    model = EigenProRegressor("linear", alpha=0.5).fit(container(X), y)
    design, design_new = (
        np.c_[samples, np.ones(len(samples))] for samples in (X, X_new)
    )
    covariance = np.linalg.inv(design.T @ design / 0.5 + np.diag([1, 1, 1, 0]))
    signal_variance = (y - y.mean()) @ model.dual_coef_ / 100
    expected = np.sqrt(
        signal_variance * np.diag(design_new @ covariance @ design_new.T)
    )
    np.testing.assert_allclose(
        model.predict(container(X_new), return_std=True)[1], expected, 1e-3
    )
