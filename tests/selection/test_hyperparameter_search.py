"""Data-driven selection of ``kernel``, ``bandwidth`` and ``alpha``."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.kernel_ridge import KernelRidge
from sklearn.preprocessing import normalize

from sklearn_eigenpro import EigenProRegressor, KernelInterpolator

from ..reference import (
    assert_close,
    compute_kernel_matrix,
    compute_predictions,
    evaluate_wave,
    make_regression_data,
)


def compute_test_mse(model, X, y, X_test, y_test):
    return np.mean((model.fit(X, y).predict(X_test) - y_test) ** 2)


def test_cv_results_match_explicit_leave_one_out(rng):
    X, y = make_regression_data(rng, 30, outputs=2)
    weights = rng.uniform(0.5, 2, 30)
    y = 5 * y / np.sqrt(np.average(y**2, axis=0, weights=weights))
    model = EigenProRegressor(bandwidth="cv", alpha="cv", fit_intercept=False)
    results = pd.DataFrame(model.fit(X, y, weights).cv_results_)
    for candidate in results.query("alpha > 1e-6")[::19].itertuples():
        kernel = "laplace", candidate.bandwidth, candidate.alpha
        predictions = np.vstack(
            [
                compute_predictions(
                    X[kept], y[kept], X[~kept], *kernel, weights[kept], intercept=False
                )
                for kept in ~np.eye(30, dtype=bool)
            ]
        )
        assert candidate.mean_squared_error == pytest.approx(
            np.average(np.mean((predictions - y) ** 2, axis=1), weights=weights)
        )
    selected = results.query(
        "bandwidth == @model.bandwidth_ and alpha == @model.alpha_"
    )
    assert (
        selected.mean_squared_error.item() <= 1.002 * results.mean_squared_error.min()
    )


@pytest.mark.parametrize("input_type", ["dense", "sparse", "precomputed"])
def test_cv_alpha_increases_with_noise(backend, rng, input_type):
    X, y_noiseless = make_regression_data(rng, 300, 2, noise=0)
    X_input = {
        "dense": X,
        "sparse": sparse.csr_array(X),
        "precomputed": compute_kernel_matrix(X, X),
    }[input_type]
    model = EigenProRegressor(
        "precomputed" if input_type == "precomputed" else "laplace",
        alpha="cv",
        backend=backend,
    )
    assert (
        model.fit(X_input, y_noiseless).alpha_
        < 0.01
        < 0.1
        < model.fit(X_input, y_noiseless + rng.standard_normal(300)).alpha_
    )


def test_cv_bandwidth_adapts_to_density_of_full_dataset(rng):
    # A uniform subsample of a few hundred samples cannot resolve this frequency.
    X = rng.random((2800, 2))
    y = np.sin(37 * X[:, 0]) * np.sin(37 * X[:, 1]) + 0.1 * rng.standard_normal(2800)
    split = X[:2200], y[:2200], X[2200:], y[2200:]
    model = EigenProRegressor("gaussian", bandwidth="cv", alpha="cv", random_state=0)
    assert (
        compute_test_mse(model, *split)
        < 0.015
        < 0.2
        < compute_test_mse(EigenProRegressor("gaussian"), *split)
    )


@pytest.mark.parametrize("kernel", ["laplace", "gaussian", "laplacian"])
@pytest.mark.usefixtures("small_learning_batches")
def test_learned_bandwidth_is_large_for_irrelevant_features(rng, kernel):
    X = rng.uniform(-1, 1, (500, 8))
    y = np.sin(4 * X[:, 0]) + X[:, 1] ** 2
    X[:, 2] *= 3
    X[:, 7] = 5
    split = X[:250], y[:250], X[250:], y[250:]
    model = EigenProRegressor(kernel, bandwidth="learn", alpha="cv", random_state=0)
    assert (
        compute_test_mse(model, *split)
        < compute_test_mse(EigenProRegressor(kernel), *split) / 10
    )
    assert model.bandwidth_[2:].min() > 3 * model.bandwidth_[:2].max()


@pytest.mark.parametrize("bandwidth", ["cv", "learn"])
@pytest.mark.parametrize("n_samples", [1, 2, 50])
def test_constant_target_is_predicted_exactly(rng, bandwidth, n_samples):
    X = rng.standard_normal((n_samples, 3))
    model = KernelInterpolator(bandwidth=bandwidth, fit_intercept=True).fit(
        X, np.full(n_samples, 2.0)
    )
    assert model.predict(X + 1) == pytest.approx(2.0)


def test_learned_bandwidth_with_sparse_input_raises_value_error(rng):
    X, y = make_regression_data(rng)
    with pytest.raises(ValueError, match="require dense X"):
        EigenProRegressor(bandwidth="learn").fit(sparse.csr_array(X), y)


@pytest.mark.parametrize("bandwidth", ["cv", "learn"])
def test_selection_is_invariant_to_weight_and_target_scale(rng, bandwidth):
    X, y = make_regression_data(rng)
    model = EigenProRegressor(bandwidth=bandwidth, alpha="cv", random_state=0)
    expected = model.fit(X, y).predict(X + 0.1)
    model.fit(X, 1e-200 * y, np.full(200, 1e-5))
    assert 1e200 * model.predict(X + 0.1) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("parameters", [{}, {"bandwidth": "cv"}, {"metric": "learn"}])
def test_cv_kernel_matches_target_smoothness(rng, parameters):
    X = rng.random((200, 2))
    y_rough = np.linalg.cholesky(compute_kernel_matrix(X, X)) @ rng.standard_normal(200)
    model = EigenProRegressor("cv", alpha="cv", **parameters, random_state=0)
    model.set_params(fit_intercept=False)  # an additive trend could carry the roughness
    assert model.fit(X, y_rough).kernel_ in ("laplace", "matern32")
    model.set_params(fit_intercept=True)
    assert model.fit(X, evaluate_wave(X)).kernel_ == "gaussian"
    assert model.alpha_ < 1e-6
    assert len(set(pd.DataFrame(model.cv_results_).kernel)) == (
        4 if "metric" in parameters else 6
    )
    assert model.score(X * 0.9 + 0.05, evaluate_wave(X * 0.9 + 0.05)) > 1 - 1e-6


def test_interpolator_skips_singular_candidates(rng):
    X = rng.random((1050, 2))
    y = np.sin(60 * X[:, 0]) * X[:, 1] + 0.01 * rng.standard_normal(1050)
    model = KernelInterpolator("cv", bandwidth="cv", random_state=0).fit(X, y)
    assert np.isinf(model.cv_results_["mean_squared_error"]).any()
    assert model.converged_


@pytest.mark.parametrize("solver", ["auto", "block"])
@pytest.mark.parametrize("n_outputs", [3, 25])
def test_per_output_alpha_matches_kernel_ridge(backend, rng, solver, n_outputs):
    X, y = make_regression_data(rng, 40, outputs=n_outputs)
    parameters = {
        "kernel": "rbf",
        "gamma": 0.3,
        "alpha": np.geomspace(0.01, 9, n_outputs),
    }
    weights = rng.uniform(0.5, 2, 40)
    model = EigenProRegressor(
        **parameters, fit_intercept=False, solver=solver, tol=1e-8, backend=backend
    ).fit(X, y, weights)
    assert_close(
        model.predict(X), KernelRidge(**parameters).fit(X, y, weights).predict(X), 1e-6
    )
    assert_close(model.alpha_, parameters["alpha"])
    single_output_model = (
        clone(model).set_params(alpha=parameters["alpha"][1]).fit(X, y[:, 1], weights)
    )
    assert_close(
        model.predict(X + 1, True)[1][:, 1],
        single_output_model.predict(X + 1, True)[1],
        1e-6,
    )
    assert_close(
        model.predict_interval(X)[0][:, 1],
        single_output_model.predict_interval(X)[0],
        1e-6,
    )


def test_cv_per_output_alpha_increases_with_output_noise(rng):
    X, y = make_regression_data(rng, 400, 2, noise=0)
    y = y[:, None] + [0, 0.2, 3] * rng.standard_normal((400, 3))
    model = EigenProRegressor("gaussian", alpha="cv_per_output").fit(X, y)
    assert (model.alpha_[1:] > 10 * model.alpha_[:-1]).all()
    assert model.converged_


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"alpha": [1, 2, 3]}, "3 values, but there are 2"),
        ({"alpha": [1, -2]}, "alpha"),
        ({"alpha": [1, 2], "n_centers": 5}, "MultiOutputRegressor"),
        ({"metric": "learn", "bandwidth": 2}, "only one"),
        ({"metric": "learn", "kernel": "poly"}, "would ignore metric"),
    ],
)
def test_invalid_alpha_or_metric_raises_value_error(rng, parameters, message):
    with pytest.raises(ValueError, match=message):
        EigenProRegressor(**parameters).fit(*make_regression_data(rng, outputs=2))


def test_selection_weights_outputs_equally_regardless_of_scale(rng):
    X = rng.random((800, 2))
    y = np.sin(5 * X) * [1000, 1]
    model = EigenProRegressor(bandwidth="learn", alpha="cv", random_state=0)
    assert model.fit(X[:150], y[:150]).score(X[150:], y[150:]) > 0.995


@pytest.mark.parametrize(
    ("parameters", "dtype", "tolerance"),
    [
        ({"kernel": "cv", "bandwidth": "cv"}, float, 1e-6),
        ({"kernel": "gaussian", "bandwidth": "cv"}, np.float32, 1e-4),
        ({"solver": "tree"}, float, 0.005),
    ],
)
def test_points_that_differ_by_rounding_are_interpolated(
    rng, parameters, dtype, tolerance
):
    latitude, longitude = np.radians(np.mgrid[-90:91:10, -180:181:10]).reshape(2, -1)
    X = np.c_[
        np.cos(latitude) * np.cos(longitude),
        np.cos(latitude) * np.sin(longitude),
        np.sin(latitude),
    ].astype(dtype)
    X_new = normalize(rng.standard_normal((200, 3)))
    model = KernelInterpolator(**parameters).fit(X, evaluate_wave(X.astype(float)))
    assert np.std(model.predict(X_new) - evaluate_wave(X_new)) < 3 * tolerance


@pytest.mark.parametrize("seed", range(3))
def test_interpolator_converges_with_learned_bandwidth(seed):
    X = np.random.default_rng(seed).uniform(-np.pi, np.pi, (200, 3))
    y = np.sin(X[:, 0]) * (1 + 0.1 * X[:, 2] ** 4) + 7 * np.sin(X[:, 1]) ** 2
    assert (
        KernelInterpolator("gaussian", bandwidth="learn", random_state=seed)
        .fit(X, y)
        .converged_
    )
