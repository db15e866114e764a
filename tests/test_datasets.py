"""Synthetic datasets, label noise and their Bayes risk."""

import numpy as np
import pytest

from sklearn_eigenpro import EigenProClassifier
from sklearn_eigenpro.datasets import (
    add_label_noise,
    bayes_risk,
    make_two_gaussians,
    two_gaussians_risk,
)


@pytest.mark.parametrize("separation", [2, 10])
@pytest.mark.parametrize("noise", [0, 0.01, 0.1, 1])
def test_bayes_classifier_error_matches_bayes_risk(separation, noise):
    X, y = make_two_gaussians(
        200_000, separation=separation, n_features=2, random_state=0
    )
    bayes_predictions = np.where(X[:, 0] < separation / 2, 1, -1)
    error = np.mean(bayes_predictions != add_label_noise(y, noise, random_state=1))
    risk = bayes_risk(noise, clean_risk=two_gaussians_risk(separation))
    assert error == pytest.approx(risk, abs=4 * (risk / len(y)) ** 0.5)
    assert abs(X[:, 1]).max() <= 1


def test_multiclass_label_noise_matches_bayes_risk(rng):
    y = rng.choice(list("abcde"), 100_000)
    y_original = y.copy()
    changed_fraction = np.mean(add_label_noise(y, 0.3, random_state=0) != y)
    assert changed_fraction == pytest.approx(bayes_risk(0.3, n_classes=5), abs=0.005)
    assert (y == y_original).all()
    with pytest.raises(ValueError, match="probability"):
        add_label_noise(y, 10)


def test_rkhs_norm_increases_with_sample_count_and_label_noise():
    X, y = make_two_gaussians(1600, random_state=0)
    model = EigenProClassifier("gaussian", bandwidth=5, alpha=0, fit_intercept=False)
    norms = [
        [
            model.fit(X[:n], add_label_noise(y, noise, random_state=0)[:n]).rkhs_norm_
            for n in (400, 800, 1600)
        ]
        for noise in (0, 0.03, 0.1)
    ]
    assert (np.diff(norms, axis=0) > 0).all()
    assert (np.diff(norms, axis=1) > 0).all()
