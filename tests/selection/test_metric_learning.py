"""Accuracy, scale invariance and gradients of ``metric="learn"``."""

import numpy as np
import pytest

from sklearn_eigenpro import EigenProClassifier, EigenProRegressor, kernels
from sklearn_eigenpro._selection.metric_optimizer import (
    LearningSet,
    MetricOptimizer,
    MetricState,
)
from sklearn_eigenpro._selection.warps import PIECE_COUNT, WarpBasis

from ..model.test_gradients import compute_finite_differences
from ..reference import (
    assert_close,
    compute_kernel_matrix,
    evaluate_wave,
    make_regression_data,
)


def make_metric_learner(**parameters):
    return EigenProRegressor(
        **{"metric": "learn", "alpha": "cv"} | parameters, random_state=0
    )


def compute_test_mse(model, X, y, n_train=300, weights=None):
    model.fit(X[:n_train], y[:n_train], weights)
    return np.mean((model.predict(X[n_train:]) - y[n_train:]) ** 2)


@pytest.mark.parametrize(
    "kernel_class", [kernels.Laplace, kernels.Matern52, kernels.Laplacian]
)
@pytest.mark.parametrize("groups", [None, np.arange(40) % 7])
def test_loss_gradient_matches_finite_differences(backend, rng, kernel_class, groups):
    X, y = make_regression_data(rng, 40, 3, outputs=2)
    shapes = {
        "overall": (),
        "alpha": (),
        "scales": (3, 1),
        "slopes": (3, PIECE_COUNT),
        "mixing": (3, 3),
    }
    parameters = {
        name: 0.2 * rng.standard_normal(shape) for name, shape in shapes.items()
    }
    learning_set = LearningSet(
        WarpBasis(X, np.array([X.min(axis=0), X.max(axis=0)])),
        y,
        rng.uniform(0.5, 2, 40),
        groups=groups,
    )
    with backend.session(1, 1) as session:
        optimizer = MetricOptimizer(
            learning_set,
            kernel_class().formula,
            session,
            np.dtype(float),
            (0, np.inf),
            None,
        )

        def compute_loss_and_gradients(values):
            return optimizer.compute_gradients(
                MetricState(learning_set.basis.widths, values), 25, np.arange(40)
            )

        for name, shape in shapes.items():
            perturbation = 2e-4 * rng.standard_normal(shape)
            forward_loss, backward_loss = (
                compute_loss_and_gradients(
                    parameters | {name: parameters[name] + sign * perturbation}
                )[0]
                for sign in (1, -1)
            )
            expected = (
                compute_loss_and_gradients(parameters)[1][name] * perturbation
            ).sum()
            assert (forward_loss - backward_loss) / 2 == pytest.approx(
                expected, rel=0.03
            )


@pytest.mark.usefixtures("small_learning_batches")
def test_learned_metric_recovers_skewed_informative_features(backend, rng):
    Z = rng.standard_normal((1000, 6))
    X, y = np.exp(2 * Z) * np.geomspace(1e-3, 1e3, 6), np.sin(2 * (Z[:, 0] - Z[:, 1]))
    X[5, 1] = 1e12
    model = make_metric_learner(backend=backend)
    assert (
        compute_test_mse(model, X, y, 200)
        < compute_test_mse(
            make_metric_learner(metric="euclidean", bandwidth="cv"), Z, y, 200
        )
        / 4
    )
    assert model.feature_importances_[:2].sum() > 0.7


def test_model_without_trend_is_the_documented_kernel_expansion(backend, rng):
    X, y = make_regression_data(rng, 150, 3)
    model = make_metric_learner(fit_intercept=False, backend=backend).fit(
        X[:100], y[:100]
    )
    knots, values = model.metric_["knots"], model.metric_["values"]
    Z = np.transpose(list(map(np.interp, X.T, knots, values, strict=True)))
    Z = Z @ model.metric_.get("mixing", np.eye(3))
    expected = compute_kernel_matrix(Z[100:], Z[:100]) @ model.dual_coef_
    assert_close(model.predict(X[100:]), expected, 1e-8)


@pytest.mark.usefixtures("small_learning_batches")
def test_learned_metric_supports_gradients_and_intervals(rng):
    X = rng.uniform(0.1, 1, (1200, 3))
    y = np.sin(9 * (X[:, 0] - X[:, 1] + X[:, 2])) + 0.05 * rng.standard_normal(1200)
    model = make_metric_learner(kernel="matern52").fit(X[:400], y[:400])
    assert "mixing" in model.metric_
    assert_close(
        model.predict_gradient(X[-20:]),
        compute_finite_differences(model.predict, X[-20:]),
        1e-4,
    )
    model = EigenProRegressor("matern52", metric=model.metric_, alpha=model.alpha_).fit(
        X[:400], y[:400]
    )
    lower, upper = model.predict_interval(X[400:])
    assert np.mean((lower < y[400:]) & (y[400:] < upper)) == pytest.approx(
        0.9, abs=0.06
    )
    assert np.median(upper - lower) < 0.25


@pytest.mark.parametrize(
    "parameters", [{}, {"metric": "euclidean", "bandwidth": "learn"}]
)
def test_prediction_error_is_invariant_to_feature_scale(rng, parameters):
    X = rng.random((800, 4))
    y = evaluate_wave(X) + 0.02 * rng.standard_normal(800)
    expected = compute_test_mse(make_metric_learner(**parameters), X, y, 150)
    assert expected < 0.003
    assert compute_test_mse(
        make_metric_learner(**parameters), X * [1e4, 1, 1e-6, 1e6] + 7, y, 150
    ) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("n_samples", [100, 400])
def test_learned_metric_does_not_overfit_pure_noise(rng, n_samples):
    X, y = rng.standard_normal((1500, 12)), rng.standard_normal(1500)
    euclidean_model = make_metric_learner(metric="euclidean", bandwidth="cv")
    assert compute_test_mse(
        make_metric_learner(), X, y, n_samples
    ) < 1.02 * compute_test_mse(euclidean_model, X, y, n_samples)


def test_low_weight_samples_do_not_determine_feature_importances(rng):
    X = rng.random((150, 2))
    y, weights = np.sin(6 * X[:, 0]), np.where(np.arange(150) < 60, 1e-8, 1)
    y[:60] = 20 * np.sin(6 * X[:60, 1])
    assert make_metric_learner().fit(X, y, weights).feature_importances_[0] > 0.8


@pytest.mark.usefixtures("small_learning_batches")
def test_multiclass_metric_learning_is_accurate_and_reports_progress(rng, capsys):
    X = rng.random((2600, 5))
    y = (6 * X[:, 0]).astype(int) * 6 + (6 * X[:, 1]).astype(int)
    model = EigenProClassifier(metric="learn", verbose=1, random_state=0)
    assert model.fit(X[:2200], y[:2200]).score(X[2200:], y[2200:]) > 0.9
    assert "Selecting" in capsys.readouterr().err


@pytest.mark.parametrize("n_samples", [1, 2, 5, 50])
def test_constant_target_is_predicted_exactly(rng, n_samples):
    X = np.c_[rng.standard_normal((n_samples, 2)), np.full(n_samples, 1e9)]
    assert make_metric_learner().fit(X, np.full(n_samples, 2.0)).predict(
        X + 1
    ) == pytest.approx(2.0)


@pytest.mark.parametrize("seed", [1, 2])
def test_rapidly_varying_interaction_is_not_taken_for_noise(seed):
    X = np.random.default_rng(seed).uniform(0.1, 1, (900, 3))
    y = np.sin(9 * (X[:, 0] - X[:, 1] + X[:, 2]))
    assert compute_test_mse(make_metric_learner(), X, y, 280) < 0.05


def test_distant_cluster_keeps_distinct_predictions(rng):
    X = np.r_[rng.random(180), 100, 200, rng.uniform(100, 200, 18)][:, None]
    queries = np.array([100.0, 150, 200])
    assert make_metric_learner().fit(X, X[:, 0]).predict(
        queries[:, None]
    ) == pytest.approx(queries, rel=0.01)


def test_heavy_tailed_feature_can_stay_linear(rng):
    X = np.c_[rng.lognormal(0, 3, 1400), rng.standard_normal(1400)]
    model = make_metric_learner().fit(X[:400], 2 * X[:400, 0])
    X_new = X[400:][X[400:, 0] < X[:400, 0].max()]
    assert model.score(X_new, 2 * X_new[:, 0]) > 0.96
    assert (np.diff(model.metric_["values"]) > 0).all()


def test_std_grows_outside_the_data_and_covers_the_error(rng):
    X, queries = rng.random((100, 2)), np.c_[[1.2, 2, 1000], [0.5] * 3]
    mean, std = (
        make_metric_learner(kernel="matern52").fit(X, X @ [3, 1]).predict(queries, True)
    )
    assert (np.diff(np.log(std)) > 1).all()
    assert (abs(mean - queries @ [3, 1]) < 2 * std).all()
