"""Prediction intervals reach their nominal coverage, overall and in subgroups."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from sklearn_eigenpro import EigenProRegressor, KernelInterpolator
from sklearn_eigenpro._uncertainty import estimator_pool
from sklearn_eigenpro.backends import NumpyBackend

from ..reference import (
    assert_close,
    compute_coverage,
    compute_kernel_matrix,
    evaluate_wave,
    make_regression_data,
)


def compute_quintile_coverages(model, X, y, sort_key):
    is_covered = compute_coverage(model, X, y)
    return np.array(
        [
            is_covered[indices].mean()
            for indices in np.array_split(np.argsort(sort_key), 5)
        ]
    )


@pytest.mark.parametrize(("copy_count", "target_offset"), [(6, 0), (2, 1e-9)])
def test_duplicates_and_equivalent_weights_give_same_intervals(
    rng, copy_count, target_offset
):
    X, y = make_regression_data(rng, 3500, 3, noise=0.3)
    y_repeated = np.tile(y[:500], copy_count)
    y_repeated[0] += target_offset
    model = EigenProRegressor().fit(np.tile(X[:500], (copy_count, 1)), y_repeated)
    weighted_model = EigenProRegressor().fit(X[:500], y[:500], copy_count)
    assert_close(
        np.array(model.predict_interval(X[400:600])),
        np.array(weighted_model.predict_interval(X[400:600])),
        1e-6,
    )
    assert compute_coverage(model, X[500:], y[500:]).mean() == pytest.approx(
        0.9, abs=0.04
    )


def test_intervals_cover_with_both_duplicates_and_noisy_replicates(rng):
    X, y = make_regression_data(rng, 3400, 3, noise=0.3)
    replicates = np.tile(y[200:400], 3) + 0.1 * rng.standard_normal(600)
    model = EigenProRegressor().fit(
        np.r_[np.tile(X[:200], (6, 1)), np.tile(X[200:400], (3, 1))],
        np.r_[np.tile(y[:200], 6), replicates],
    )
    assert compute_coverage(model, X[400:], y[400:]).mean() > 0.85


@pytest.mark.parametrize("alpha", ["cv", "auto"])
def test_std_of_merged_replicates_matches_jittered_replicates(rng, alpha):
    X, X_new = rng.random((12, 2)).repeat(8, axis=0), rng.random((50, 2))
    y = 3 * evaluate_wave(X) + rng.standard_normal(96)
    merged, jittered = (
        EigenProRegressor(alpha=alpha).fit(X + jitter * rng.standard_normal(X.shape), y)
        for jitter in (0, 1e-9)
    )
    assert (len(merged.support_), len(jittered.support_)) == (12, 96)
    assert_close(
        *(np.array(model.predict(X_new, True)) for model in (merged, jittered)), 1e-5
    )


@pytest.mark.parametrize("point_count", [3, 80])
def test_intervals_cover_replicates_at_training_and_new_points(rng, point_count):
    points = rng.random((point_count + 2000, 2))
    point_indices = np.r_[
        rng.integers(point_count, size=2400), point_count + np.arange(2000)
    ]
    X = points[point_indices]
    y = evaluate_wave(X) + 0.3 * rng.standard_normal(len(X))
    is_covered = compute_coverage(EigenProRegressor().fit(X[:400], y[:400]), X, y)
    assert is_covered[400:2400].mean() == pytest.approx(0.9, abs=0.05)
    assert is_covered[2400:].mean() > (0.85 if point_count > 3 else 0.5)


def evaluate_borehole(unit_cube):
    low = [0.05, 100, 63070, 990, 63.1, 700, 1120, 9855]
    high = [0.15, 50000, 115600, 1110, 116, 820, 1680, 12045]
    rw, r, Tu, Hu, Tl, Hl, L, Kw = (low + unit_cube * np.subtract(high, low)).T
    log_ratio = np.log(r / rw)
    return (
        2
        * np.pi
        * Tu
        * (Hu - Hl)
        / (log_ratio * (1 + Tu / Tl) + 2 * L * Tu / rw**2 / Kw)
    )


def test_tuned_interpolator_is_not_overconfident(rng):
    X = rng.random((2080, 8))
    y = evaluate_borehole(X)
    model = KernelInterpolator("gaussian", metric="learn", random_state=0).fit(
        X[:80], y[:80]
    )
    mean, std = model.predict(X[80:], return_std=True)
    assert compute_coverage(model, X[80:], y[80:], 0.95).mean() > 0.8
    assert np.mean(abs(mean - y[80:]) < 1.96 * std) > 0.8
    assert np.median(std) < 0.3 * y.std()


def test_intervals_cover_with_learned_metric_and_irrelevant_features(rng):
    X = rng.standard_normal((3150, 20))
    y = (
        np.sin(X[:, 0])
        + X[:, 1] * X[:, 2] / 2
        + X[:, 3] / 2
        + 0.3 * rng.standard_normal(3150)
    )
    model = EigenProRegressor(metric="learn", alpha="cv", random_state=0).fit(
        X[:150], y[:150]
    )
    assert compute_coverage(model, X[150:], y[150:]).mean() == pytest.approx(
        0.9, abs=0.06
    )


@pytest.mark.parametrize(("n_samples", "is_weighted"), [(1500, True), (3200, False)])
def test_intervals_adapt_to_noise_proportional_to_target(rng, n_samples, is_weighted):
    X = rng.uniform(0, 4, (n_samples + 5000, 2))
    mean = np.exp(X[:, 0] + X[:, 1] / 10)
    y = mean * np.exp(0.2 * rng.standard_normal(len(X)))
    weights = (0.2 * mean[:n_samples]) ** -2 if is_weighted else None
    model = EigenProRegressor(random_state=0).fit(X[:n_samples], y[:n_samples], weights)
    coverages = compute_quintile_coverages(model, X[-5000:], y[-5000:], mean[-5000:])
    assert coverages == pytest.approx([0.9] * 5, abs=0.06)
    assert np.mean(model.predict_interval(X[-5000:])[0] < 0) < 0.01


def test_intervals_adapt_to_feature_dependent_noise(rng):
    X = rng.uniform(-1, 1, (6500, 3))
    y = 2 * X[:, 0] + 0.2 * np.exp(1.5 * X[:, 2]) * rng.standard_normal(6500)
    model = EigenProRegressor().fit(X[:1500], y[:1500])
    coverages = compute_quintile_coverages(model, X[1500:], y[1500:], X[1500:, 2])
    assert coverages == pytest.approx([0.9] * 5, abs=0.075)


def test_intervals_are_equal_tailed_under_skewed_noise(rng):
    X = rng.random((6000, 2))
    y = evaluate_wave(X) + rng.exponential(size=6000)
    lower, upper = (
        EigenProRegressor().fit(X[:1000], y[:1000]).predict_interval(X[1000:])
    )
    assert [np.mean(y[1000:] < lower), np.mean(y[1000:] > upper)] == pytest.approx(
        [0.05, 0.05], abs=0.025
    )


def test_interval_width_increases_up_to_extreme_coverage(rng):
    X, y = make_regression_data(rng, 20_100)
    model = EigenProRegressor().fit(X[:100], y[:100])
    widths = [
        np.ptp(model.predict_interval(X[-1:], coverage))
        for coverage in (0.9, 0.99, 0.999, 0.9999)
    ]
    assert (np.diff(widths) > 0.1 * widths[0]).all()
    assert compute_coverage(model, X[100:], y[100:], 0.999).mean() > 0.998


def test_nystrom_std_matches_exact_std_between_clusters(rng):
    X = np.r_[rng.uniform(0, 3, 200), rng.uniform(7, 10, 200)][:, None]
    y, queries = np.sin(2 * X[:, 0]) + 0.1 * rng.standard_normal(400), [[4], [5]]
    exact_std, nystrom_std = (
        EigenProRegressor("gaussian", bandwidth=0.7, n_centers=centers)
        .fit(X, y)
        .predict(queries, True)[1]
        for centers in (None, np.linspace(0, 10, 30)[:, None])
    )
    assert nystrom_std == pytest.approx(exact_std, rel=0.2)


def test_local_std_approximates_exact_std_on_clustered_points(rng, monkeypatch):
    monkeypatch.setattr(estimator_pool, "_MAX_EXACT_SIZE", 0)
    cluster_centers = rng.random((10, 2))[rng.integers(10, size=1900)]
    X = np.r_[
        cluster_centers + 0.005 * rng.standard_normal((1900, 2)), rng.random((100, 2))
    ]
    model, X_new = (
        KernelInterpolator(solver="block").fit(X, evaluate_wave(X)),
        rng.random((100, 2)),
    )
    K, K_cross = (
        compute_kernel_matrix(X, Z, bandwidth=model.bandwidth_) for Z in (X, X_new)
    )
    signal_variance = (evaluate_wave(X) - model.intercept_) @ model.dual_coef_ / 2000
    exact_std = np.sqrt(
        signal_variance * (1 - (K_cross * np.linalg.solve(K, K_cross)).sum(axis=0))
    )
    assert (model.predict(X_new, True)[1] / exact_std).max() < 1.3
    assert model.predict(X[::20], True)[1].max() < 1e-5


def test_concurrent_calls_factor_once_per_alpha(rng, monkeypatch):
    X, y = make_regression_data(rng, 150, outputs=12)
    model = EigenProRegressor(alpha=np.geomspace(0.01, 1, 12)).fit(X, y)
    factored_sizes, cholesky, barrier = [], NumpyBackend.cholesky, threading.Barrier(6)
    monkeypatch.setattr(
        NumpyBackend,
        "cholesky",
        lambda self, matrix: (
            factored_sizes.append(len(matrix)) or cholesky(self, matrix)
        ),
    )

    def predict_std(_):
        barrier.wait(60)
        return model.predict(X[:5], return_std=True)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(predict_std, range(12)))
    assert factored_sizes == [150] * 12


@pytest.mark.parametrize("parameters", [{"alpha": 1e-12}, {}])
def test_intervals_cover_with_ill_conditioned_linear_kernel(rng, parameters):
    X = rng.standard_normal((3500, 5))
    y = X.sum(axis=1) + rng.standard_normal(3500)
    model = EigenProRegressor("linear", **parameters).fit(1e5 * X[:500], y[:500])
    assert compute_coverage(model, 1e5 * X[500:], y[500:]).mean() == pytest.approx(
        0.9, abs=0.04
    )


def test_intervals_include_the_solver_error(rng):
    X = np.exp(0.8 * rng.standard_normal((2500, 1)))
    y = 3 * X[:, 0]
    model = KernelInterpolator("matern32", bandwidth=300).fit(X[:500], y[:500])
    lower, upper = model.predict_interval(X[500:])
    error = np.std(model.predict(X[:500]) - y[:500])
    assert 0 < 3 * error < (upper - lower).min()
