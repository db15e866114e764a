"""Label encoding, class weights and error history of ``EigenProClassifier``."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import make_classification, make_multilabel_classification
from sklearn.metrics import f1_score, recall_score

from sklearn_eigenpro import EigenProClassifier, EigenProRegressor

from ..reference import assert_close, make_regression_data


@pytest.mark.parametrize("solver", ["direct", "block"])
@pytest.mark.parametrize("n_classes", [2, 3, 300])
@pytest.mark.filterwarnings("ignore:The number of unique classes")
def test_decision_function_matches_regression_on_encoded_labels(
    backend, rng, solver, n_classes
):
    class_indices = np.concatenate(
        [np.arange(n_classes), rng.integers(0, n_classes - 1, n_classes + 50)]
    )
    X, labels = (
        rng.standard_normal((len(class_indices), 5)),
        np.char.mod("c%04d", class_indices),
    )
    encoded_labels = np.where(class_indices[:, None] == np.arange(n_classes), 1.0, -1.0)
    X, labels, encoded_labels = X[:1100], labels[:1100], encoded_labels[:1100]
    model = EigenProClassifier(
        alpha=0.01, solver=solver, tol=1e-5, backend=backend, random_state=0
    )
    if n_classes == 300:
        model.set_params(bandwidth=0.3)
    model.fit(X, labels)
    regressor = EigenProRegressor(alpha=0.01, bandwidth=model.bandwidth_).fit(
        X, encoded_labels[:, 1] if n_classes == 2 else encoded_labels
    )
    assert_close(model.decision_function(X), regressor.predict(X), 1e-3)
    np.testing.assert_array_equal(model.predict(X), labels)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_multilabel_matches_one_classifier_per_label(backend, container):
    X, Y = make_multilabel_classification(150, random_state=0)
    model = EigenProClassifier(backend=backend).fit(X[:100], container(Y[:100]))
    for column, labels in enumerate(Y.T):
        binary_model = EigenProClassifier().fit(X[:100], labels[:100])
        np.testing.assert_array_equal(
            model.predict(X)[:, column], binary_model.predict(X)
        )


@pytest.mark.parametrize("multilabel", [False, True])
@pytest.mark.parametrize("class_weight", ["balanced", {1: 9}])
def test_class_weight_increases_minority_recall(class_weight, multilabel):
    X, y = make_classification(3000, weights=[0.9], class_sep=0.6, random_state=0)
    targets = np.c_[X[:, 0] > 0, y] if multilabel else y

    def compute_recall(weight):
        model = EigenProClassifier(class_weight=weight).fit(X[:1000], targets[:1000])
        return recall_score(y[1000:], model.predict(X[1000:]).reshape(2000, -1)[:, -1])

    assert compute_recall(class_weight) > compute_recall(None) + 0.1


@pytest.mark.parametrize("n_classes", [2, 3])
def test_class_weight_is_equivalent_to_sample_weight(rng, n_classes):
    X, y = make_regression_data(rng)
    y = np.digitize(y, [0, 0.5][: n_classes - 1])
    expected = (
        EigenProClassifier(alpha=1).fit(X, y, 1 + 3 * (y == 1)).predict_proba(X + 1)
    )
    model = EigenProClassifier(alpha=1, class_weight={1: 4}).fit(X, y)
    assert_close(model.predict_proba(X + 1), expected)
    np.testing.assert_array_equal(model.predict(X + 1), expected.argmax(axis=1))
    assert 1 not in model.set_params(class_weight={1: 0}).fit(X, y).predict(X)


@pytest.mark.parametrize("parameters", [{}, {"alpha": 0}, {"n_centers": 600}], ids=str)
def test_balanced_class_weight_keeps_high_f1_on_separable_rare_class(rng, parameters):
    X, y = rng.standard_normal((4000, 30)), np.arange(4000) % 101 == 0
    X[y, 0] += 8
    model = EigenProClassifier(class_weight="balanced", **parameters)
    assert f1_score(y[2000:], model.fit(X[:2000], y[:2000]).predict(X[2000:])) > 0.9


def test_unknown_labels_in_class_weight_or_y_val_raise_value_error(rng):
    X, y = make_regression_data(rng)
    with pytest.raises(ValueError, match="class_weight names"):
        EigenProClassifier(class_weight={"yes": 2}).fit(X, y > 0)
    with pytest.raises(ValueError, match="y_val has classes"):
        EigenProClassifier().fit(X, y > 0, X_val=X, y_val=np.full(200, 5))


@pytest.mark.parametrize("n_classes", [2, 4])
def test_stop_at_zero_error_stops_at_first_epoch_without_training_errors(
    backend, rng, n_classes
):
    X, y = rng.standard_normal((400, 10)), rng.integers(0, n_classes, 400)
    model = EigenProClassifier(
        alpha=0, stop_at_zero_error=True, backend=backend, random_state=0
    )
    errors = model.fit(X, y).history_["train_error"]
    assert model.solver_ == "eigenpro"
    assert not model.converged_
    assert model.score(X, y) == 1
    assert errors[-1] == 0 < errors[-2]
    assert model.rkhs_norm_ < EigenProClassifier(alpha=0).fit(X, y).rkhs_norm_


def test_error_history_matches_score_with_duplicates_and_weights(backend, rng):
    X, y = rng.integers(0, 6, (300, 2)), rng.integers(0, 3, 300)
    weights = rng.integers(0, 4, 300)
    model = EigenProClassifier(backend=backend).fit(
        X, y, weights, X_val=X + 0.4, y_val=y
    )
    assert model.history_["train_error"][-1] == pytest.approx(
        1 - model.score(X, y, weights)
    )
    assert model.history_["val_error"][-1] == pytest.approx(1 - model.score(X + 0.4, y))
