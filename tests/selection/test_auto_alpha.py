"""``alpha="auto"`` selects 0.01 on noiseless data and increases with the noise."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.metrics import log_loss

from sklearn_eigenpro import EigenProClassifier, EigenProRegressor

from ..reference import make_regression_data


@pytest.mark.parametrize("n_samples", [200, 700, 1300])
def test_auto_alpha_increases_with_noise(backend, rng, n_samples):
    X, y = make_regression_data(rng, n_samples, noise=0)
    model = EigenProRegressor(backend=backend)
    assert model.fit(X, y).alpha_ == 0.01
    assert model.fit(X, y + 2 * rng.standard_normal(n_samples)).alpha_ >= 1


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_auto_alpha_is_independent_of_random_state(rng, container):
    X, y = make_regression_data(rng, 1200, noise=0.3)
    assert (
        len(
            {
                EigenProRegressor(random_state=seed).fit(container(X), y).alpha_
                for seed in (0, 1, None)
            }
        )
        == 1
    )


def test_auto_alpha_outperforms_mean_prediction_on_noisy_counts(rng):
    X = rng.standard_normal((4000, 10))
    y = rng.negative_binomial(1, 1 / (1 + 5 * np.exp(0.3 * X[:, 0])))
    fixed_alpha_score, auto_alpha_score = (
        EigenProRegressor(alpha=alpha).fit(X[:1500], y[:1500]).score(X[1500:], y[1500:])
        for alpha in (0.01, "auto")
    )
    assert fixed_alpha_score < 0 < auto_alpha_score


def test_auto_alpha_fits_four_sample_xor():
    X, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
    assert list(EigenProClassifier().fit(X, y).predict(X)) == y


def test_normalized_uniform_weights_match_unweighted_fit(rng):
    X = rng.random((500, 2))
    y = np.sin(6 * X[:, 0]) + 0.05 * rng.standard_normal(500)
    weighted_model = EigenProRegressor().fit(X, y, np.full(500, 1 / 500))
    np.testing.assert_allclose(
        weighted_model.predict(X), EigenProRegressor().fit(X, y).predict(X), atol=1e-8
    )


def test_single_extreme_weight_keeps_log_loss_low(rng):
    X = rng.standard_normal((1300, 3))
    y = X[:, 0] + 0.5 * rng.standard_normal(1300) > 0
    model = EigenProClassifier().fit(X[:300], y[:300], np.r_[1e6, np.ones(299)])
    assert log_loss(y[300:], model.predict_proba(X[300:])) < 0.55
