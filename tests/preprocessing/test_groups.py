"""Hyperparameter selection, early stopping and calibration hold out whole groups."""

import pickle

import numpy as np
import pytest
import sklearn
from sklearn.gaussian_process.kernels import Matern, WhiteKernel
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from sklearn_eigenpro import EigenProClassifier, EigenProRegressor

from ..reference import assert_close, compute_coverage, make_regression_data


@pytest.fixture
def grouped_data(rng):
    """Ten training samples from each of 60 groups, and 3,000 from new groups."""
    groups = np.r_[np.arange(600) // 10, 60 + np.arange(3000)]
    X = rng.standard_normal((3060, 3))[groups] + 0.1 * rng.standard_normal((3600, 3))
    y = X[:, 0] + rng.standard_normal(3060)[groups] + 0.2 * rng.standard_normal(3600)
    return X[:600], y[:600], groups[:600], X[600:], y[600:]


@pytest.mark.parametrize(
    "parameters",
    [{}, {"alpha": "cv"}, {"n_centers": 100}, {"bandwidth": "cv"}, {"copy_X": False}],
    ids=str,
)
def test_intervals_cover_new_groups(grouped_data, parameters):
    X, y, groups, X_new, y_new = grouped_data
    X, y, groups = X[::2], y[::2], groups[::2]
    model = EigenProRegressor(**parameters, random_state=0)
    assert compute_coverage(model.fit(X, y), X_new, y_new).mean() < 0.75
    unpickled_model = pickle.loads(pickle.dumps(model.fit(X, y, groups=groups)))
    assert compute_coverage(unpickled_model, X_new, y_new).mean() == pytest.approx(
        0.9, abs=0.06
    )


@pytest.mark.parametrize(
    "parameters", [{}, {"alpha": "cv"}, {"alpha": "cv", "metric": "learn"}], ids=str
)
@pytest.mark.usefixtures("small_learning_batches")
def test_selection_matches_group_k_fold_grid_search(grouped_data, parameters):
    X, y, groups, *test_data = grouped_data
    search = GridSearchCV(
        EigenProRegressor(), {"alpha": [0.01, 0.1, 1, 10]}, cv=GroupKFold()
    )
    model = EigenProRegressor(**parameters, random_state=0).fit(X, y, groups=groups)
    assert (
        model.score(*test_data)
        > search.fit(X, y, groups=groups).score(*test_data) - 0.04
    )
    assert (
        model.score(*test_data) > EigenProRegressor().fit(X, y).score(*test_data) + 0.05
    )


def test_groups_reduce_log_loss_on_new_groups(backend, grouped_data):
    X, y, groups, X_new, y_new = grouped_data
    ungrouped_loss, grouped_loss = (
        log_loss(
            y_new > 0,
            EigenProClassifier(backend=backend)
            .fit(X, y > 0, groups=group_labels)
            .predict_proba(X_new),
        )
        for group_labels in (None, groups.astype(str))
    )
    assert grouped_loss < 0.65 < ungrouped_loss


@pytest.mark.parametrize("alpha", ["auto", "cv"])
def test_local_subsamples_leave_groups_out(rng, alpha):
    groups = np.arange(1500) // 5
    X = rng.standard_normal((300, 2))[groups] + 1e-3 * rng.standard_normal((1500, 2))
    y = X[:, 0] + rng.standard_normal(300)[groups]
    model = EigenProRegressor(alpha=alpha, random_state=0)
    assert model.fit(X, y).alpha_ <= 0.01
    assert model.fit(X, y, groups=groups).alpha_ >= 1


def test_early_stopping_holds_out_whole_groups_and_duplicates(grouped_data):
    X, y, groups, *_ = grouped_data
    model = EigenProRegressor(early_stopping=True, random_state=0)
    assert set(np.bincount(groups[model.fit(X, y, groups=groups).support_])) == {0, 10}
    assert len(model.fit(np.tile(X, (3, 1)), np.tile(y, 3)).support_) == 540


def test_grid_search_routes_groups_by_default(grouped_data):
    X, y, groups, X_new, y_new = grouped_data
    pipeline = make_pipeline(StandardScaler(), EigenProRegressor())
    with sklearn.config_context(enable_metadata_routing=True):
        search = GridSearchCV(pipeline, {}, cv=GroupKFold(2)).fit(X, y, groups=groups)
    pipeline.fit(X, y, eigenproregressor__groups=groups)
    X_new, best_model = pipeline[:-1].transform(X_new), search.best_estimator_[-1]
    assert_close(
        *(model.predict_interval(X_new)[0] for model in (best_model, pipeline[-1]))
    )
    assert compute_coverage(best_model, X_new, y_new).mean() > 0.84


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([0, 1], "one label per sample"),
        (["a", None] * 100, "missing labels"),
        ([0, np.nan] * 100, "NaN"),
    ],
)
def test_invalid_groups_raise_value_error(rng, groups, message):
    with pytest.raises(ValueError, match=message):
        EigenProRegressor().fit(*make_regression_data(rng), groups=groups)


def test_single_group_is_ignored(rng):
    X, y = make_regression_data(rng, 100)
    grouped_model = EigenProRegressor().fit(X, y, groups=[7] * 100)
    assert_close(
        np.array(grouped_model.predict_interval(X)),
        np.array(EigenProRegressor().fit(X, y).predict_interval(X)),
    )


def test_intervals_cover_with_few_groups():
    coverages = []
    for rng in np.random.default_rng(0).spawn(8):
        groups = np.r_[np.arange(240) // 20, 12 + np.arange(500)]
        X = rng.standard_normal((512, 4))[groups] + 0.05 * rng.standard_normal((740, 4))
        y = np.sin(X[:, 0]) + 0.5 * rng.standard_normal(512)[groups]
        model = EigenProRegressor().fit(X[:240], y[:240], groups=groups[:240])
        coverages.append(compute_coverage(model, X[240:], y[240:]).mean())
    assert np.mean(coverages) > 0.86


@pytest.mark.parametrize("parameters", [{}, {"alpha": "cv"}], ids=str)
@pytest.mark.parametrize("n_classes", [2, 5])
def test_one_group_per_class_gives_informative_probabilities(
    rng, n_classes, parameters
):
    y = np.arange(200) % n_classes
    X = rng.standard_normal((200, 5)) + 6 * np.eye(5)[y]
    model = EigenProClassifier(**parameters).fit(X, y, groups=y)
    assert log_loss(y, model.predict_proba(X)) < 0.2


def test_early_stopping_keeps_a_large_group_and_every_class_in_training(rng):
    X, y = make_regression_data(rng, 400)
    groups = np.r_[np.zeros(380), 1 + np.arange(20) % 3]
    for seed in range(4):
        model = EigenProRegressor(early_stopping=True, random_state=seed)
        assert len(model.fit(X, y, groups=groups).support_) >= 380
    with pytest.raises(ValueError, match="every class"):
        EigenProClassifier(early_stopping=True).fit(X, y > 0, groups=y > 0)


@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"alpha": "cv"},
        {"alpha": 0.01},
        {"kernel": Matern(nu=0.5) + WhiteKernel(1e-5)},
    ],
    ids=str,
)
@pytest.mark.parametrize("decimals", [6, 15])
def test_duplicates_that_differ_by_rounding_are_left_out_together(
    rng, decimals, parameters
):
    X = rng.standard_normal((2300, 3))
    y = np.sin(X[:, 0]) + 0.5 * rng.standard_normal(2300)
    model = EigenProRegressor(**parameters).fit(
        np.r_[X[:300], X[:300].round(decimals)], np.tile(y[:300], 2)
    )
    assert compute_coverage(model, X[300:], y[300:]).mean() == pytest.approx(
        0.9, abs=0.06
    )
