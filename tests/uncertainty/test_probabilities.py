"""Probabilities are informative and calibrated on new samples."""

import numpy as np
import pytest
from sklearn.datasets import load_digits, make_classification
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.svm import SVC

from sklearn_eigenpro import EigenProClassifier

pytestmark = pytest.mark.filterwarnings("ignore:The number of unique classes")


def compute_log_loss(model, X, y):
    return log_loss(y, model.predict_proba(X), labels=model.classes_)


def draw_rare_class(rng, n_samples, slope):
    X = rng.standard_normal((n_samples, 5))
    return X, rng.random(n_samples) < 1 / (
        1 + np.exp(3.5 + slope**2 / 3 - slope * X[:, 0])
    )


def test_log_loss_with_many_small_classes_is_below_logistic_regression(rng):
    y = np.arange(1800) % 150
    X = rng.standard_normal((150, 128))[y] + 2 * rng.standard_normal((1800, 128))
    loss, baseline_loss = (
        compute_log_loss(model.fit(X[:1200], y[:1200]), X[1200:], y[1200:])
        for model in (EigenProClassifier(), LogisticRegression())
    )
    assert loss < baseline_loss


@pytest.mark.parametrize("class_size", [1, 2, 3])
def test_few_samples_per_class_give_informative_probabilities(class_size):
    X, y = load_digits(return_X_y=True)
    X, n_train = X / 16, 10 * class_size
    loss, baseline_loss = (
        compute_log_loss(model.fit(X[:n_train], y[:n_train]), X[n_train:], y[n_train:])
        for model in (EigenProClassifier(), LogisticRegression())
    )
    assert loss < baseline_loss < np.log(10)


def draw_imbalanced_classes(dataset_name, rng):
    if dataset_name == "four classes":
        weights = [0.6, 0.3, 0.095, 0.005]
        return make_classification(
            5000, n_informative=6, n_classes=4, weights=weights, random_state=2
        )
    X = rng.standard_normal((2010 if dataset_name == "distant class" else 402, 5))
    y = (X[:, 0] + 0.5 * rng.standard_normal(len(X)) > 0) * (
        dataset_name == "distant class"
    )
    X[::201, 1] += 8
    return X, np.where(np.arange(len(X)) % 201, y, 2)


@pytest.mark.parametrize(
    "dataset_name", ["distant class", "single sample", "four classes"]
)
def test_balanced_class_weight_matches_svc_accuracy(rng, dataset_name):
    X, y = draw_imbalanced_classes(dataset_name, rng)
    n_train = len(y) // 2
    accuracy, svc_accuracy = (
        estimator_class(class_weight="balanced")
        .fit(X[:n_train], y[:n_train])
        .score(X[n_train:], y[n_train:])
        for estimator_class in (EigenProClassifier, SVC)
    )
    assert accuracy > svc_accuracy - 0.02


@pytest.mark.parametrize("slope", [0, 0.8])
def test_subsampled_negatives_are_calibrated_through_weights(rng, slope):
    (X, y), (X_test, y_test) = (draw_rare_class(rng, 8000, slope) for _ in range(2))
    is_kept = y | (rng.random(8000) < 0.05)
    model = EigenProClassifier().fit(
        X[is_kept], y[is_kept], np.where(y, 1, 20)[is_kept]
    )
    assert model.predict_proba(X_test)[:, 1].mean() == pytest.approx(y.mean(), rel=0.2)
    assert compute_log_loss(model, X_test, y_test) < (1.01 - 0.02 * slope) * log_loss(
        y_test, np.full(8000, y.mean())
    )


def test_learned_metric_calibrates_each_quintile_of_rare_class(rng):
    X, y = draw_rare_class(rng, 12_500, slope=2)
    X *= [1, 1e4, 1, 1e-3, 1]
    model = EigenProClassifier(metric="learn", random_state=0)
    probabilities = model.fit(X[:2500], y[:2500]).predict_proba(X[2500:])[:, 1]
    assert probabilities.min() < 0.005
    for quintile in np.array_split(np.argsort(probabilities), 5):
        assert probabilities[quintile].mean() == pytest.approx(
            y[2500:][quintile].mean(), rel=0.3, abs=0.005
        )


@pytest.mark.parametrize("n_classes", [2, 20])
@pytest.mark.parametrize("n_samples", [150, 3300])
def test_pure_noise_probabilities_match_class_frequencies(rng, n_classes, n_samples):
    X = rng.standard_normal((n_samples + 1500, 6))
    y = rng.geometric(0.2 if n_classes > 2 else 0.8, len(X)).clip(max=n_classes)
    is_test = (np.arange(len(y)) >= n_samples) & np.isin(y, y[:n_samples])
    model = EigenProClassifier(random_state=0).fit(X[:n_samples], y[:n_samples])
    frequencies = np.bincount(y[:n_samples]) / n_samples
    assert (
        compute_log_loss(model, X[is_test], y[is_test])
        < -1.02 * np.log(frequencies[y[is_test]]).mean()
    )
    predicted = model.classes_[model.predict_proba(X).argmax(axis=1)]
    np.testing.assert_array_equal(predicted, model.predict(X))


def test_oversampled_duplicates_do_not_leak_into_calibration(rng):
    X = rng.standard_normal((3300, 3))
    y = X[:, 0] + rng.standard_normal(3300) > 0
    y_repeated = np.tile(y[:300], 6)
    y_repeated[0] = ~y_repeated[0]
    expected = compute_log_loss(
        EigenProClassifier().fit(X[:300], y[:300], 6), X[300:], y[300:]
    )
    model = EigenProClassifier().fit(np.tile(X[:300], (6, 1)), y_repeated)
    assert compute_log_loss(model, X[300:], y[300:]) < 1.02 * expected


def test_replicates_of_few_points_are_calibrated(rng):
    X = rng.integers(0, 2, (1000, 2))
    y = (X[:, 0] != X[:, 1]) ^ (rng.random(1000) < 0.1)
    probabilities = EigenProClassifier().fit(X, y).predict_proba([[0, 0], [0, 1]])[:, 1]
    assert probabilities == pytest.approx([0.1, 0.9], abs=0.04)


@pytest.mark.parametrize("values", [(1, 2), (-1, 1), (False, True)])
def test_multilabel_predictions_keep_the_label_values(rng, values):
    X = rng.standard_normal((100, 3))
    y = np.where(X > 0, values[1], values[0])
    predictions = EigenProClassifier().fit(X, y).predict(X)
    assert predictions.dtype == y.dtype
    np.testing.assert_array_equal(predictions, y)
