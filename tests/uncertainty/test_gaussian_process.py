"""Covariances, draws, likelihoods, leave-one-out predictions and approximations."""

import copy
from dataclasses import replace

import numpy as np
import pytest
from scipy import linalg, stats
from sklearn.base import clone
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ExpSineSquared, Matern, WhiteKernel
from sklearn.model_selection import LeaveOneOut, cross_val_predict

from sklearn_eigenpro import EigenProRegressor, KernelInterpolator, kernels
from sklearn_eigenpro._estimators import gaussian_process
from sklearn_eigenpro._uncertainty import estimator_pool

from ..reference import assert_close


def make_noisy_data(rng, count, dimension=2):
    X = rng.random((count, dimension))
    y = np.sin(5 * X.sum(axis=1)) + 0.1 * rng.standard_normal(count)
    return X, y, rng.uniform(-0.1, 1.1, (12, dimension))


def test_covariances_draws_and_likelihood_match_scikit_learn(rng):
    X, y, queries = make_noisy_data(rng, 40)
    X[:6], weights = X[6:12], rng.uniform(0.5, 2, 40)
    model = EigenProRegressor(
        "matern32", bandwidth=0.3, alpha=0.1, fit_intercept=False
    ).fit(X, y, weights)
    c = model.signal_variance_
    peer = GaussianProcessRegressor(
        c * Matern(0.3), alpha=c * 0.1 / weights, optimizer=None
    ).fit(X, y)
    for options in ({"return_cov": True}, {"return_std": True}):
        for actual, expected in zip(
            model.predict(queries, **options),
            peer.predict(queries, **options),
            strict=True,
        ):
            assert_close(actual, expected)
    assert_close(model.sample_y(queries, 3, 7), peer.sample_y(queries, 3, 7), 1e-6)
    assert model.log_marginal_likelihood() == pytest.approx(
        peer.log_marginal_likelihood()
    )


def test_spline_likelihood_is_the_density_of_contrasts(rng):
    X, y, _ = make_noisy_data(rng, 30)
    model = EigenProRegressor("thin_plate_spline", bandwidth=2, alpha=0.01).fit(X, y)
    contrasts = linalg.null_space(np.vstack([np.ones(30), X.T]))
    matrix = (
        contrasts.T @ (kernels.ThinPlateSpline(2)(X) + 0.01 * np.eye(30)) @ contrasts
    )
    densities = [
        stats.multivariate_normal(cov=factor * model.signal_variance_ * matrix).logpdf(
            y @ contrasts
        )
        for factor in (1, 0.99, 1.01)
    ]
    assert model.log_marginal_likelihood() == pytest.approx(densities[0])
    assert np.argmax(densities) == 0


@pytest.mark.parametrize(
    "parameters",
    [{}, {"kernel": "cubic"}, {"trend": "quadratic"}, {"fit_intercept": False}],
)
def test_leave_one_out_matches_refitting(rng, parameters):
    X, y, _ = make_noisy_data(rng, 20)
    X[:3], y = X[3:6], np.column_stack([y, 5 + y**2])
    model, weights = (
        EigenProRegressor(bandwidth=0.5, alpha=[0.1, 0.3], **parameters),
        rng.uniform(0.5, 2, 20),
    )
    expected = cross_val_predict(
        model, X, y, cv=LeaveOneOut(), params={"sample_weight": weights}
    )
    predictions, stds = model.fit(X, y, weights).predict_leave_one_out(return_std=True)
    assert_close(predictions, expected, 1e-8)
    refit = clone(model).fit(X[1:], y[1:], weights[1:])
    assert_close(
        stds[0] ** 2 / model.signal_variance_,
        refit.predict(X[:1], True)[1][0] ** 2 / refit.signal_variance_,
        1e-8,
    )


@pytest.mark.parametrize(
    "parameters",
    [
        {"kernel": "matern52", "bandwidth": [0.3, 2]},
        {"kernel": "laplacian"},
        {"kernel": "poly"},
        {"kernel": "linear"},
        {"kernel": "quintic"},
        {"metric": "haversine"},
        {"metric": "learn", "random_state": 0},
    ],
)
def test_std_gradient_and_covariance_agree_with_std(rng, parameters):
    X, y, queries = make_noisy_data(rng, 40)
    model = EigenProRegressor(**parameters).fit(X, np.column_stack([y, y**2]))
    differences = [
        np.subtract(
            model.predict(queries + step, True), model.predict(queries - step, True)
        )
        for step in 1e-6 * np.eye(2)
    ]
    for actual, expected in zip(
        model.predict_gradient(queries, return_std_gradient=True),
        np.stack(differences, axis=-1) / 2e-6,
        strict=True,
    ):
        assert_close(actual, expected, 1e-3)
    assert_close(
        model.predict(queries, return_cov=True)[1].diagonal().T,
        model.predict(queries, True)[1] ** 2,
        1e-7,
    )


@pytest.mark.parametrize(
    ("kernel", "alpha"),
    [
        ("laplace", 0),
        ("matern52", 0),
        ("gaussian", 0.01),
        ("cauchy", 0.01),
        ("inverse_multiquadric", 0.01),
        ("laplacian", 0.01),
        ("linear_spline", 0.1),
        ("thin_plate_spline", 0),
        ("cubic", 0),
        ("quintic", 0),
        ("multiquadric", 0.01),
    ],
)
def test_large_simulations_have_the_posterior_covariance(
    rng, monkeypatch, kernel, alpha
):
    monkeypatch.setattr(gaussian_process, "_MAX_CHOLESKY_SIZE", 0)
    X, y, queries = make_noisy_data(rng, 30)
    model = EigenProRegressor(kernel, bandwidth=0.5, alpha=alpha).fit(X, y)
    means, covariance = model.predict(queries, return_cov=True)
    stds = covariance.diagonal()[:, None] ** 0.5
    scores = (model.sample_y(queries, 640) - means[:, None]) / stds
    assert abs(scores @ scores.T / 640 - covariance / stds / stds.T).max() < 0.25
    assert np.mean(scores**2) == pytest.approx(1, abs=0.12)


@pytest.mark.parametrize(
    ("kernel", "alpha", "dimension"),
    [
        ("laplace", 0, 2),
        ("thin_plate_spline", 0.01, 2),
        ("gaussian", 0.1, 1),
        ("cubic", 0, 5),
    ],
)
def test_cells_approximate_exact_results_on_clusters(
    rng, monkeypatch, kernel, alpha, dimension
):
    X, y, queries = make_noisy_data(rng, 900, dimension)
    X[:800] = X[-4:].repeat(200, axis=0) + 0.02 * rng.standard_normal((800, dimension))
    queries = np.vstack([queries, X[::90] + 1e-3])
    model = EigenProRegressor(kernel, alpha=alpha).fit(X, y)
    approximate = copy.copy(model)
    expected = (
        model.predict(queries, True)[1],
        model.predict_leave_one_out() - y,
        model.predict_gradient(queries, True)[1],
    )
    monkeypatch.setattr(estimator_pool, "_MAX_EXACT_SIZE", 0)
    approximate._state = replace(
        model._state,
        posterior_data=model._state.posterior_data._replace(was_factored=False),
    )
    stds = approximate.predict(queries, True)[1]
    assert 0 < abs(stds / expected[0] - 1).max() < 0.1
    assert approximate.predict(queries[:1], True)[1] == pytest.approx(stds[0])
    assert_close(approximate.predict_gradient(queries, True)[1], expected[2], 0.1)
    if dimension < 3:
        assert_close(approximate.predict_leave_one_out() - y, expected[1], 0.03)


def test_results_that_need_a_large_factor_raise_value_error(rng, monkeypatch):
    monkeypatch.setattr(estimator_pool, "_MAX_FACTORED_SIZE", 10)
    X, y, queries = make_noisy_data(rng, 50)
    model = EigenProRegressor(RBF(), solver="block").fit(X, y)
    with pytest.raises(ValueError, match='solver="direct"'):
        model.log_marginal_likelihood()
    with pytest.raises(ValueError, match='solver="direct"'):
        model.predict(queries, return_cov=True)
    with pytest.raises(ValueError, match="kernel by name"):
        model.sample_y(queries)
    with pytest.raises(ValueError, match="n_centers"):
        EigenProRegressor(n_centers=5).fit(X, y).predict_leave_one_out()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_composite_kernel_reaches_the_likelihood_of_scikit_learn(rng):
    X = np.sort(rng.uniform(0, 8, (70, 1)), axis=0)
    y = np.sin(6 * X[:, 0]) + np.sin(X[:, 0] / 2) + 0.1 * rng.standard_normal(70)
    kernel = 1.0 * RBF(3) + 1.0 * ExpSineSquared(1, 1.04)
    peer = GaussianProcessRegressor(kernel + WhiteKernel(0.1)).fit(X, y)
    for each in (kernel, kernel + WhiteKernel(0.1)):
        model = EigenProRegressor(each, bandwidth="learn", fit_intercept=False).fit(
            X, y
        )
        assert model.log_marginal_likelihood() > peer.log_marginal_likelihood() - 0.05
        assert_close(model.predict(X + 1), peer.predict(X + 1), 0.02)
    assert kernel.k1.k2.length_scale == 3


def test_warm_start_extends_the_factor_and_leaves_earlier_models_valid(rng):
    X, y, queries = make_noisy_data(rng, 120, 4)
    model = KernelInterpolator(bandwidth=1, warm_start=True).fit(X[:50], y[:50])
    earlier, storage = (
        model._copy_parameters(),
        model._cache["factored_samples"].factor.storage,
    )
    earlier.__dict__ = dict(vars(model))
    model.fit(X[:53], y[:53])
    assert model._cache["factored_samples"].factor.storage is storage
    earlier.fit(X[np.r_[:50, 100:110]], y[np.r_[:50, 100:110]])
    cases = [(model, np.r_[:53]), (earlier, np.r_[:50, 100:110])]
    for fitted, rows in cases:
        assert_close(
            np.array(fitted.predict(queries, True)),
            np.array(
                KernelInterpolator(bandwidth=1)
                .fit(X[rows], y[rows])
                .predict(queries, True)
            ),
        )
    for rows, bandwidth in ((np.r_[:110], 1), (np.r_[:111], 2), (np.r_[1:112], 2)):
        model.set_params(bandwidth=bandwidth).fit(X[rows], y[rows] ** 2)
        assert_close(
            np.array(model.predict(queries, True)),
            np.array(
                KernelInterpolator(bandwidth=bandwidth)
                .fit(X[rows], y[rows] ** 2)
                .predict(queries, True)
            ),
        )


def test_copies_count_as_one_weighted_sample(rng):
    X, y, _ = make_noisy_data(rng, 30)
    weighted = EigenProRegressor(alpha=0.01).fit(X, y, np.full(30, 2))
    doubled = clone(weighted).fit(np.tile(X, (2, 1)), np.tile(y, 2))
    assert_close(doubled.predict_leave_one_out()[30:], weighted.predict_leave_one_out())
    assert doubled.log_marginal_likelihood() == pytest.approx(
        weighted.log_marginal_likelihood()
    )


def test_sample_that_determines_the_trend_is_not_left_out(rng):
    X, y, queries = make_noisy_data(rng, 40)
    X[1:, 1] = 0
    model = EigenProRegressor("thin_plate_spline").fit(X, y)
    assert np.flatnonzero(np.isnan(model.predict_leave_one_out())).tolist() == [0]
    assert abs(np.array(model.predict_interval(queries, 0.99))).max() < 100
    with pytest.raises(ValueError, match="Add samples"):
        model.fit(X[:3], y[:3]).predict_interval(queries)


def test_tuned_white_kernel_has_the_noise_as_its_std_in_any_unit(rng):
    X, y, _ = make_noisy_data(rng, 80, 1)
    model = EigenProRegressor(1.0 * RBF() + WhiteKernel(), bandwidth="learn").fit(
        1e5 * X, y
    )
    assert np.median(model.predict(1e5 * X, True)[1]) == pytest.approx(0.11, abs=0.04)
