"""Stopping on ``tol``, ``max_iter`` and the validation loss."""

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import ConvergenceWarning

from sklearn_eigenpro import EigenProClassifier, EigenProRegressor

from ..reference import compute_residual, make_regression_data


def test_zero_tol_runs_max_iter_epochs_without_warning(backend, rng):
    model = EigenProRegressor(tol=0, max_iter=45, backend=backend).fit(
        *make_regression_data(rng, 60)
    )
    assert len(pd.DataFrame(model.history_)) == model.n_iter_ == 45
    assert model.history_["residual"][-1] < 1e-10


def test_convergence_warning_reports_final_residual(rng):
    X, y = make_regression_data(rng)
    with pytest.warns(ConvergenceWarning, match="increase max_iter") as records:
        model = EigenProRegressor(solver="sgd", max_iter=2).fit(X, y)
    assert f"{compute_residual(model, y):.2g}" in str(records[0].message)
    assert records[0].filename == __file__
    assert not model.converged_


@pytest.mark.parametrize("n_iter_no_change", [1, 4])
def test_early_stopping_restores_best_epoch(backend, rng, n_iter_no_change):
    X, y = make_regression_data(rng, 600, noise=1)
    model = EigenProRegressor(
        alpha=0,
        solver="eigenpro",
        early_stopping=True,
        validation_fraction=0.25,
        n_iter_no_change=n_iter_no_change,
        backend=backend,
        random_state=0,
    ).fit(X, y)
    validation_indices, losses = (
        np.setdiff1d(np.arange(600), model.support_),
        model.history_["val_mse"],
    )
    assert len(validation_indices) == 150
    assert model.n_iter_ - n_iter_no_change == model.best_epoch_ == losses.argmin() + 1
    assert np.mean(
        (model.predict(X[validation_indices]) - y[validation_indices]) ** 2
    ) == pytest.approx(losses.min())
    assert model.rkhs_norm_ == model.history_["rkhs_norm"][losses.argmin()]
    assert not hasattr(
        model.set_params(early_stopping=False, solver="auto").fit(X, y), "best_epoch_"
    )


def test_validation_split_keeps_singleton_class_in_training_set(rng):
    X, y = rng.standard_normal((41, 2)), [0] * 20 + [1] * 20 + [2]
    model = EigenProClassifier(early_stopping=True, validation_fraction=0.5).fit(X, y)
    assert list(np.bincount(np.take(y, model.support_))) == [10, 10, 1]
    with pytest.raises(ValueError, match="leaves none"):
        model.set_params(validation_fraction=0.1).fit(X[18:22], y[18:22])
