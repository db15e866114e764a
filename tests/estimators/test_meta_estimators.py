"""Compatibility with scikit-learn's meta-estimators and model selection tools."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.ensemble import (
    BaggingClassifier,
    StackingClassifier,
    StackingRegressor,
    VotingClassifier,
)
from sklearn.experimental import enable_halving_search_cv  # noqa: F401
from sklearn.inspection import permutation_importance
from sklearn.linear_model import Ridge
from sklearn.model_selection import (
    GridSearchCV,
    HalvingGridSearchCV,
    cross_val_predict,
    cross_validate,
)
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from sklearn_eigenpro import EigenProClassifier, EigenProRegressor, KernelInterpolator

from ..reference import assert_close, make_regression_data


@pytest.fixture
def regression_data(rng):
    X = rng.uniform(-2, 2, (400, 3))
    return X, np.sin(2 * X[:, 0]) + X[:, 1] ** 2 / 2


@pytest.mark.parametrize(
    "estimator_class", [EigenProRegressor, EigenProClassifier, KernelInterpolator]
)
def test_parallel_grid_search_matches_serial(regression_data, estimator_class):
    X, y = regression_data
    y = y > 0.5 if estimator_class is EigenProClassifier else y
    pipeline = Pipeline([("scale", StandardScaler()), ("model", estimator_class())])
    grid = {"model__bandwidth": [1e-3, 3.0]}
    serial, parallel = (
        GridSearchCV(pipeline, grid, n_jobs=n_jobs).fit(X, y) for n_jobs in (1, 2)
    )
    assert parallel.best_params_ == {"model__bandwidth": 3.0}
    assert_close(
        *(search.cv_results_["mean_test_score"] for search in (serial, parallel))
    )


def test_parallel_grid_search_supports_lambda_kernel(regression_data):
    model = EigenProRegressor(
        lambda X, Z: (1 + X @ Z.T) ** 3, solver="block", random_state=0
    )
    serial, parallel = (
        GridSearchCV(model, {"alpha": [1, 10]}, n_jobs=n_jobs).fit(*regression_data)
        for n_jobs in (1, 2)
    )
    assert_close(
        *(search.cv_results_["mean_test_score"] for search in (serial, parallel)), 1e-4
    )


def test_column_transformer_pipeline_fits_dataframe(regression_data, rng):
    X, y = regression_data
    frame = pd.DataFrame(X, columns=["a", "b", "c"]).assign(
        kind=rng.choice(["p", "q"], 400)
    )
    y = y + (frame["kind"] == "p")
    preprocessor = make_column_transformer(
        (OneHotEncoder(sparse_output=False), ["kind"]), remainder=StandardScaler()
    )
    pipeline = make_pipeline(preprocessor, EigenProRegressor()).set_output(
        transform="pandas"
    )
    assert pipeline.fit(frame[:300], y[:300]).score(frame[300:], y[300:]) > 0.85
    assert "remainder__a" in pipeline[-1].feature_names_in_


def test_halving_grid_search_selects_best_alpha(regression_data):
    search = HalvingGridSearchCV(
        EigenProRegressor(), {"alpha": [1e-2, 1e2, 1e4]}, random_state=0
    )
    assert search.fit(*regression_data).best_params_ == {"alpha": 1e-2}


def test_cross_val_predict_supports_decision_function(regression_data):
    X, y = regression_data
    scores = cross_val_predict(
        EigenProClassifier(), X, y > 0.5, method="decision_function"
    )
    assert np.mean((scores > 0) == (y > 0.5)) > 0.85


def test_calibrated_classifier_cv_gives_informative_probabilities(regression_data):
    X, y = regression_data
    labels = np.digitize(y, [0, 1])
    model = CalibratedClassifierCV(EigenProClassifier(), method="temperature")
    probabilities = model.fit(X[:300], labels[:300]).predict_proba(X[300:])
    assert probabilities[np.arange(100), labels[300:]].mean() > 0.6


@pytest.mark.parametrize(
    "model",
    [
        TransformedTargetRegressor(EigenProRegressor(), transformer=StandardScaler()),
        StackingRegressor([("kernel", EigenProRegressor()), ("linear", Ridge())]),
    ],
)
def test_meta_regressors_predict_accurately(regression_data, model):
    X, y = regression_data
    assert model.fit(X[:300], y[:300]).score(X[300:], y[300:]) > 0.95


def test_predict_proba_supports_scorers_and_ensembles(regression_data):
    X, y = regression_data
    labels = pd.Series(np.array(["low", "mid", "high"])[np.digitize(y, [0, 1])]).astype(
        "category"
    )
    estimators = [("kernel", EigenProClassifier()), ("bayes", GaussianNB())]
    scores = cross_validate(
        estimators[0][1], X, labels, scoring=["neg_log_loss", "roc_auc_ovr"]
    )
    assert scores["test_neg_log_loss"].mean() > -0.45
    assert scores["test_roc_auc_ovr"].mean() > 0.93
    for model in (
        VotingClassifier(estimators, voting="soft"),
        StackingClassifier(estimators),
    ):
        assert model.fit(X[:300], labels[:300]).score(X[300:], labels[300:]) > 0.75


def test_bagging_classifier_predicts_accurately(regression_data):
    X, y = regression_data
    model = BaggingClassifier(EigenProClassifier(), random_state=0).fit(
        X[:300], y[:300] > 0.5
    )
    assert model.score(X[300:], y[300:] > 0.5) > 0.85


def test_permutation_importance_is_low_for_irrelevant_feature(regression_data):
    X, y = regression_data
    result = permutation_importance(EigenProRegressor().fit(X, y), X, y, random_state=0)
    assert result.importances_mean[2] < result.importances_mean[:2].min() / 10


def test_pipeline_routes_sample_weight_and_validation_data(rng):
    (X, y), (X_val, y_val) = make_regression_data(rng), make_regression_data(rng, 50)
    weights = rng.random(200)
    with sklearn.config_context(enable_metadata_routing=True):
        model = EigenProRegressor(random_state=0)
        model.set_fit_request(sample_weight=True, X_val=True, y_val=True)
        scaler = StandardScaler().set_fit_request(sample_weight=False)
        pipeline = make_pipeline(scaler, model, transform_input=["X_val"])
        pipeline.fit(9 * X, y, sample_weight=weights, X_val=9 * X_val, y_val=y_val)
    assert model.intercept_ == pytest.approx(np.average(y, weights=weights))
    mse = np.mean((pipeline.predict(9 * X_val) - y_val) ** 2)
    assert model.history_["val_mse"][-1] == pytest.approx(mse)
