"""Plots of the training history."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from sklearn.pipeline import make_pipeline

from sklearn_eigenpro import EigenProRegressor
from sklearn_eigenpro.plot import HistoryDisplay

from .reference import assert_close, make_regression_data


def test_history_display_plots_requested_metrics(rng):
    X, y = make_regression_data(rng)
    pipeline = make_pipeline(EigenProRegressor(solver="block")).fit(X, y)
    history, ax = pipeline[-1].history_, Figure().subplots()
    metrics = ["residual", "train_mse"]
    display = HistoryDisplay.from_estimator(
        pipeline, metrics, against="time", name="a", ax=ax
    )
    for line, metric in zip(display.lines_, metrics, strict=True):
        assert_close(line.get_xydata(), np.c_[history["time"], history[metric]])
    assert display.lines_[1].get_label() == "a, Training MSE"
    assert (ax.get_xlabel(), ax.get_yscale()) == ("Time (s)", "log")
    with pytest.raises(ValueError, match="need X_val"):
        display.plot("val_mse", ax=ax)
