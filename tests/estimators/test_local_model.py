"""``n_neighbors``, and the progress of long fits."""

import pickle
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.gaussian_process.kernels import Matern

from sklearn_eigenpro import EigenProClassifier, EigenProRegressor, KernelInterpolator
from sklearn_eigenpro._estimators import progress_bar

from ..reference import assert_close


def make_data(rng, count=1500, noise=0.2):
    X = rng.random((count, 4))
    return X, np.sin(6 * X[:, 0]) * X[:, 1] + X[:, 2] + noise * rng.standard_normal(
        count
    )


def test_enough_neighbors_give_the_exact_model(rng):
    X, y = make_data(rng, 100)
    local, exact = (
        EigenProRegressor(n_neighbors=each).fit(X, y) for each in (100, None)
    )
    np.testing.assert_array_equal(local.predict(X + 0.1), exact.predict(X + 0.1))


def test_weighted_outputs_are_close_to_the_exact_model(rng, backend):
    X, y = make_data(rng, 700)
    y, weights, queries = (
        np.column_stack([y, 1e100 * y**2]),
        rng.uniform(0.2, 3, 700),
        rng.random((200, 4)),
    )
    local = EigenProRegressor(
        alpha=0.3, n_neighbors=150, backend=backend, random_state=0
    ).fit(X, y, weights)
    expected = EigenProRegressor(alpha=0.3).fit(X, y, weights).predict(queries)
    assert (local.solver_, local.converged_) == ("local", True)
    assert (
        np.std(
            local.predict(queries) / expected.std(axis=0)
            - expected / expected.std(axis=0),
            axis=0,
        )
        < 0.16
    ).all()
    mse = np.average((local.predict(X) - y) ** 2, axis=0, weights=weights).mean()
    assert local.history_["train_mse"][-1] == pytest.approx(mse, 1e-3)


def test_interpolator_is_exact_continuous_and_differentiable(rng):
    X, y = make_data(rng, 600)
    model = KernelInterpolator("matern32", n_neighbors=40, random_state=0).fit(X, y)
    assert_close(model.predict(X), y, 1e-6)
    line = np.linspace(X[0], X[1], 20_001)
    values, slopes = (
        model.predict(line),
        model.predict_gradient(line) @ (line[1] - line[0]),
    )
    # A jump at a cut would be missing from the integral of the gradient.
    integrals = np.cumsum(slopes[1:] + slopes[:-1]) / 2
    assert_close(values[0] + integrals, values[1:], 2e-3)
    assert_close(model.predict(line[77:78]), values[77:78])


@pytest.mark.parametrize("form", ["sparse", "wide", "callable", "memmap", "bits"])
def test_input_forms_fit_and_survive_saving(rng, tmp_path, form):
    X, y = make_data(rng, 1000, noise=0)
    model = EigenProRegressor(n_neighbors=100, random_state=0)
    if form == "sparse":
        X = sparse.csr_array(X)
    elif form == "wide":
        X = X @ rng.standard_normal((4, 70))
    elif form == "callable":
        model.kernel = Matern()
    elif form == "bits":
        X, model.kernel = (
            (X[..., None] > np.linspace(0, 1, 20)).reshape(1000, -1),
            "laplacian",
        )
    else:
        np.save(tmp_path / "X.npy", X := np.tile(X, 60))
        X = np.load(tmp_path / "X.npy", mmap_mode="r")
        model.set_params(max_memory="4MB", copy_X=False)
    model = pickle.loads(pickle.dumps(model.fit(X[:800], y[:800])))
    assert model.score(X[800:], y[800:]) > 0.95
    assert_close(model.predict(X[800:801]), model.predict(X[800:])[:1], 1e-4)


@pytest.mark.parametrize("has_groups", [False, True])
def test_intervals_and_stds_hold(rng, has_groups):
    X, y = make_data(rng, 5000)
    groups = np.arange(3500) // 5 if has_groups else None
    model = EigenProRegressor(n_neighbors=100, random_state=0).fit(
        X[:3500], y[:3500], groups=groups
    )
    lower, upper = model.predict_interval(X[3500:])
    assert np.mean((lower < y[3500:]) & (y[3500:] < upper)) == pytest.approx(
        0.9, abs=0.03
    )
    stds = model.predict([[0.5] * 4, [3] * 4], return_std=True)[1]
    assert 0 < 2 * stds[0] < stds[1]


@pytest.mark.usefixtures("small_learning_batches")
def test_raw_frame_gives_calibrated_probabilities(rng):
    X, y = make_data(rng, 1800, noise=0.4)
    frame = pd.DataFrame(
        {
            "a": X[:, 0],
            "b": X[:, 1],
            "c": np.array(["u", "v", "w"])[(3 * X[:, 2]).astype(int)],
        }
    )
    for model, samples, labels in (
        (EigenProClassifier(metric="learn"), frame, y > 0.5),
        (EigenProClassifier(), X, np.digitize(y, [0.2, 0.8])),
    ):
        model.set_params(n_neighbors=100, random_state=0).fit(
            samples[:600], labels[:600]
        )
        accuracy = model.score(samples[600:], labels[600:])
        assert model.solver_ == "local"
        assert accuracy > 0.55
        assert model.predict_proba(samples[600:]).max(axis=1).mean() == pytest.approx(
            accuracy, abs=0.05
        )


def test_validation_loss_is_that_of_the_model(rng):
    X, y = make_data(rng, 600)
    model = EigenProRegressor(n_neighbors=50).fit(
        X[:500], y[:500], X_val=X[500:], y_val=y[500:]
    )
    assert model.history_["val_mse"][-1] == pytest.approx(
        np.mean((model.predict(X[500:]) - y[500:]) ** 2)
    )
    for method in (
        model.predict_leave_one_out,
        model.log_marginal_likelihood,
        lambda: model.sample_y(X[:2]),
    ):
        with pytest.raises(ValueError, match="n_neighbors"):
            method()


@pytest.mark.parametrize(
    "parameters",
    [
        {"n_centers": 3},
        {"solver": "block"},
        {"kernel": "cubic"},
        {"kernel": "precomputed"},
    ],
)
def test_conflicting_parameters_raise_value_error(parameters):
    with pytest.raises(ValueError, match="n_neighbors"):
        EigenProRegressor(n_neighbors=3, **parameters).fit(np.eye(9), np.arange(9))


@pytest.mark.parametrize(
    ("is_terminal", "verbose", "limit"),
    [(True, "auto", 0), (False, "auto", 0), (True, 0, 0), (True, "auto", 60)],
)
def test_only_long_interactive_fits_show_progress(
    rng, monkeypatch, capsys, is_terminal, verbose, limit
):
    monkeypatch.setattr(progress_bar, "_LONG_FIT_SECONDS", limit)
    monkeypatch.setattr(progress_bar, "_MIN_MEASURED_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    EigenProRegressor(solver="block", verbose=verbose).fit(*make_data(rng, 600))
    text = capsys.readouterr().err
    assert (
        ("Fitting" in text and "n_neighbors" in text)
        if is_terminal and verbose and not limit
        else not text
    )


def test_model_is_continuous_on_a_line(rng):
    x = np.arange(1000.0)[:, None]
    model = EigenProRegressor(n_neighbors=50).fit(
        x, np.sin(x[:, 0] / 20) + 0.3 * rng.standard_normal(1000)
    )
    assert abs(model.predict(x + 0.5001) - model.predict(x + 0.4999)).max() < 1e-3


def test_linear_kernel_gives_the_exact_model(rng):
    X = rng.random((300, 3))
    assert (
        EigenProRegressor("linear", n_neighbors=50)
        .fit(X, X @ [1, 2, 3])
        .score(X, X @ [1, 2, 3])
        > 0.9999
    )
