"""``warm_start=True`` initializes the solver from the previous coefficients."""

import pytest

from sklearn_eigenpro import EigenProRegressor

from ..reference import compute_residual, make_regression_data


def test_warm_start_resumes_from_previous_solution(backend, rng):
    X, y = make_regression_data(rng, 500)
    model = EigenProRegressor(
        solver="block",
        batch_size=100,
        tol=1e-2,
        warm_start=True,
        backend=backend,
        random_state=0,
    )
    previous_residual = model.fit(X, y).history_["residual"][-1]
    assert (
        model.set_params(tol=1e-6).fit(X, y).history_["residual"][0] < previous_residual
    )
    assert compute_residual(model, y) <= 1e-6


@pytest.mark.parametrize(
    "change", ["alpha", "bandwidth", "y", "n_samples", "n_outputs"]
)
def test_warm_start_converges_after_data_or_parameters_change(backend, rng, change):
    X, y = make_regression_data(rng, 300)
    model = EigenProRegressor(
        solver="block", tol=1e-6, warm_start=True, backend=backend
    )
    model.fit(X, 1e6 * y if change == "y" else y)
    if change in ("alpha", "bandwidth"):
        model.set_params(**{change: 9.0})
    elif change != "y":
        X, y = make_regression_data(
            rng, 350, outputs=2 if change == "n_outputs" else None
        )
    assert compute_residual(model.fit(X, y), y) <= 1e-6
