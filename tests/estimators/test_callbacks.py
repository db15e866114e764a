"""Progress bars and scikit-learn callbacks."""

import re

import numpy as np
import pytest
import sklearn
from sklearn import callback
from sklearn.metrics import get_scorer

from sklearn_eigenpro import EigenProRegressor
from sklearn_eigenpro._estimators.progress_bar import ProgressBar

from ..reference import make_regression_data


def test_progress_bar_advances_within_epoch(rng, capsys, monkeypatch):
    X, y = make_regression_data(rng, 600)
    positions, update_fraction = [], ProgressBar.update_fraction

    def record_position(bar, fraction):
        update_fraction(bar, fraction)
        positions.append(getattr(bar._bar, "n", 0))

    monkeypatch.setattr(ProgressBar, "update_fraction", record_position)
    model = EigenProRegressor(batch_size=50).fit(X, y)
    assert capsys.readouterr() == ("", "")
    model.set_params(verbose=1).fit(X, y)
    assert re.search(r"\[\d\d:\d\d<.*, residual \d", capsys.readouterr().err)
    assert sum(0 < position < 1 for position in positions) > 5


def test_callback_runs_after_each_epoch_and_can_stop_fit(rng):
    X, y = make_regression_data(rng)
    scores = []

    class StopAfterThreeEpochs(callback.FitCallback):
        def setup(self, estimator, context): ...
        def teardown(self, estimator, context): ...
        def on_fit_task_begin(self, estimator, context): ...

        def on_fit_task_end(self, estimator, context, *, fitted_estimator=None):
            scores.append(np.mean((fitted_estimator.predict(X) - y) ** 2))
            return len(scores) == 3

    model = (
        EigenProRegressor(solver="sgd").set_callbacks(StopAfterThreeEpochs()).fit(X, y)
    )
    assert scores == pytest.approx(model.history_["train_mse"][[0, 1, 2, 2]], rel=1e-4)


def test_scoring_monitor_receives_weights_and_validation_data(rng):
    (X, y), (X_val, y_val), weights = (
        make_regression_data(rng),
        make_regression_data(rng, 50),
        rng.random(200),
    )
    with sklearn.config_context(enable_metadata_routing=True):
        weighted_scorer = get_scorer("r2").set_score_request(sample_weight=True)
        unweighted_scorer = get_scorer("r2").set_score_request(sample_weight=False)
        monitor = callback.ScoringMonitor(
            scoring_train=weighted_scorer, scoring_val=unweighted_scorer
        )
        model = EigenProRegressor(alpha=1).set_callbacks(monitor)
        model.fit(X, y, weights, X_val=X_val, y_val=y_val)
        log = monitor.get_logs()
    assert log.train_scores[-1]["score"] == pytest.approx(model.score(X, y, weights))
    assert log.val_scores[-1]["score"] == pytest.approx(model.score(X_val, y_val))


def test_scoring_monitor_receives_weights_without_routing(rng):
    (X, y), weights = make_regression_data(rng), rng.random(200)
    monitor = callback.ScoringMonitor(scoring_train=get_scorer("r2"))
    model = EigenProRegressor(alpha=1).set_callbacks(monitor).fit(X, y, weights)
    assert monitor.get_logs().train_scores[-1]["score"] == pytest.approx(
        model.score(X, y, weights)
    )
