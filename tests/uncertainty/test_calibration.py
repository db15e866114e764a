"""Intervals and probabilities are calibrated for each solver and input type."""

from itertools import product

import numpy as np
import pytest
from scipy import sparse
from scipy.special import expit, softmax
from sklearn.metrics import log_loss

from sklearn_eigenpro import EigenProClassifier, EigenProRegressor
from sklearn_eigenpro._uncertainty import estimator_pool

from ..reference import assert_close, compute_kernel_matrix, make_regression_data

CASE_PARAMETERS = {
    "direct": {},
    "local": {"solver": "block"},
    "zero alpha": {"alpha": 0},
    "centers": {"n_centers": 150, "random_state": 0},
    "callable": {"kernel": lambda X, Z: compute_kernel_matrix(X, Z, bandwidth=3)},
    "sparse": {"solver": "block"},
    "duplicates": {},
}


def make_case_features(case, rng, request):
    X = rng.standard_normal((2200, 4))
    if case in ("local", "sparse"):
        request.getfixturevalue("local_approximation")
        monkeypatch = request.getfixturevalue("monkeypatch")
        monkeypatch.setattr(estimator_pool, "_CUSP_LOCAL_SIZES", (128, 48))
    if case == "duplicates":
        X = X.round().clip(-1, 1)
    return X, sparse.csr_array(X) if case == "sparse" else X


@pytest.mark.parametrize("case", CASE_PARAMETERS)
def test_intervals_reach_nominal_coverage(rng, request, case):
    X, X_input = make_case_features(case, rng, request)
    y = np.sin(2 * X[:, :2]) + [0.02, 0.5] * rng.standard_t(4, (2200, 2))
    model = EigenProRegressor(**CASE_PARAMETERS[case]).fit(X_input[:1300], y[:1300])
    for coverage in (0.5, 0.9):
        lower, upper = model.predict_interval(X_input[1300:], coverage)
        empirical_coverage = ((lower < y[1300:]) & (y[1300:] < upper)).mean(axis=0)
        assert (coverage - 0.085 + 0.06 * coverage < empirical_coverage).all()
        assert (empirical_coverage < coverage + 0.1 - 0.05 * coverage).all()


@pytest.mark.filterwarnings("ignore:.*repeat the features")
@pytest.mark.parametrize(
    ("case", "task"),
    [
        *product([*CASE_PARAMETERS, "precomputed"], ["multiclass"]),
        *product(
            ["direct", "local", "centers", "duplicates"], ["binary", "multilabel"]
        ),
    ],
)
def test_calibrated_log_loss_is_near_that_of_optimal_temperature(
    rng, request, case, task
):
    X, X_input = make_case_features(case, rng, request)
    if case == "precomputed":
        X_input = compute_kernel_matrix(X, X[:1300], bandwidth=3)
    utilities = 3 * X[:, :3] + rng.gumbel(size=(2200, 3))
    y = {"binary": utilities[:, 0] > 1, "multiclass": utilities.argmax(axis=1)}.get(
        task, utilities > 2
    )
    model = EigenProClassifier(**CASE_PARAMETERS.get(case, {"kernel": case})).fit(
        X_input[:1300], y[:1300]
    )
    X_input, y = X_input[1300:], y[1300:]
    probabilities, scores = (
        model.predict_proba(X_input),
        model.decision_function(X_input),
    )
    assert_close(np.log(probabilities), model.predict_log_proba(X_input))
    if task == "multilabel":
        assert ((probabilities > 0.5) == model.predict(X_input)).all()
        y, probabilities, scores = y.ravel(), probabilities.ravel(), scores.ravel()
    else:
        assert (
            model.classes_[probabilities.argmax(axis=1)] == model.predict(X_input)
        ).all()
    link = expit if scores.ndim == 1 else lambda logits: softmax(logits, axis=1)
    best_loss = min(
        log_loss(y, link(inverse_temperature * scores))
        for inverse_temperature in np.geomspace(1, 8, 15)
    )
    assert log_loss(y, probabilities) < 1.04 * best_loss


@pytest.mark.parametrize(
    "parameters",
    [
        {
            "kernel": "gaussian",
            "alpha": 0,
            "solver": "eigenpro",
            "early_stopping": True,
        },
        {"solver": "eigenpro", "tol": 0, "max_iter": 1},
        {"solver": "sgd", "tol": 0, "max_iter": 5},
        {"kernel": "gaussian", "alpha": 1e-6},
    ],
)
def test_unconverged_and_overfitted_models_are_calibrated(rng, parameters):
    X, y = make_regression_data(rng, 2800, 5)
    model = EigenProRegressor(**parameters, random_state=0).fit(X[:1300], y[:1300])
    lower, upper = model.predict_interval(X[1300:])
    assert np.mean((lower < y[1300:]) & (y[1300:] < upper)) == pytest.approx(
        0.9, abs=0.04
    )
    y = y + 0.3 * rng.standard_normal(2800) > 0
    model = EigenProClassifier(**parameters, random_state=0).fit(X[:1300], y[:1300])
    scores = model.decision_function(X[1300:])
    best_loss = min(
        log_loss(y[1300:], expit(inverse_temperature * scores))
        for inverse_temperature in np.geomspace(0.02, 20, 40)
    )
    assert log_loss(y[1300:], model.predict_proba(X[1300:])) < 1.05 * best_loss


def test_indefinite_kernel_gives_informative_probabilities(rng):
    X = rng.standard_normal((600, 3))
    K, y = np.tanh(X @ X[:300].T + 1), X[:, 0] > 0
    model = EigenProClassifier("precomputed", alpha=1).fit(K[:300], y[:300])
    assert log_loss(y[300:], model.predict_proba(K[300:])) < 0.69
