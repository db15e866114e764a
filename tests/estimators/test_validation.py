"""Invalid data and parameters raise errors that name the cause."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.gaussian_process.kernels import RBF

from sklearn_eigenpro import (
    EigenProClassifier,
    EigenProRegressor,
    KernelInterpolator,
    kernels,
)

from ..reference import (
    assert_close,
    make_regression_data,
)


@pytest.mark.parametrize("invalid_value", [np.nan, np.inf])
@pytest.mark.parametrize("argument_index", range(3))
def test_failed_fit_preserves_estimator_state(rng, invalid_value, argument_index):
    X, y = make_regression_data(rng)
    invalid_arguments = [X[:, :2].copy(), y.copy(), np.ones(200)]
    invalid_arguments[argument_index][3] = invalid_value
    model = EigenProRegressor()
    with pytest.raises(ValueError, match=r"NaN|infinity"):
        model.fit(*invalid_arguments)
    with pytest.raises(NotFittedError):
        model.predict(X)
    expected = model.fit(X, y).predict(X)
    with pytest.raises(ValueError, match=r"NaN|infinity"):
        model.fit(*invalid_arguments)
    assert_close(model.predict(X), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sample_weight": -np.ones(200)}, "Negative"),
        ({"sample_weight": np.zeros(200)}, "zero"),
        ({"sample_weight": np.ones(3)}, "one weight per sample"),
        ({"X_val": np.ones((3, 4))}, "both or neither"),
        ({"X_val": np.ones((3, 5)), "y_val": np.ones(3)}, "expecting 4 features"),
        (
            {"X_val": np.ones((3, 4)), "y_val": np.ones((3, 2))},
            "y_val has 2 columns, but y has 1",
        ),
    ],
)
def test_invalid_fit_arguments_raise_value_error(rng, arguments, message):
    with pytest.raises(ValueError, match=message):
        EigenProRegressor().fit(*make_regression_data(rng), **arguments)


@pytest.mark.parametrize("name", sorted(EigenProClassifier().get_params()))
def test_invalid_value_of_each_parameter_raises_value_error(rng, name):
    X, y = make_regression_data(rng, 20)
    model = EigenProClassifier().set_params(**{name: "invalid"})
    with pytest.raises(ValueError, match=f"{name}|seed"):
        model.fit(X, y > 0)


def test_dual_coef_is_read_only_and_assignment_updates_predictions(rng):
    X, y = make_regression_data(rng)
    model = EigenProRegressor(fit_intercept=False).fit(X, y)
    original_predictions = model.predict(X)
    with pytest.raises(ValueError, match="read-only"):
        model.dual_coef_ *= 2
    model.dual_coef_ = 2 * model.dual_coef_
    assert_close(model.predict(X), 2 * original_predictions)


@pytest.mark.parametrize("argument_index", range(3))
def test_masked_values_raise_value_error(rng, argument_index):
    arrays = [*make_regression_data(rng), np.ones(200)]
    arrays[argument_index] = np.ma.masked_array(arrays[argument_index])
    model = EigenProRegressor().fit(*arrays)  # an empty mask is valid
    arrays[argument_index][3] = np.ma.masked
    with pytest.raises(ValueError, match=r"masked values.*Drop those samples"):
        model.fit(*arrays)
    with pytest.raises(ValueError, match="masked values"):
        model.predict(np.ma.masked_greater(arrays[0], 1))


def test_datetime_and_timedelta_inputs_raise_value_error():
    days = np.arange("2020-01-01", "2020-01-21", dtype="datetime64[D]")
    y = np.arange(20.0)
    frame = pd.DataFrame({"when": pd.to_datetime(days, utc=True), "load": y})
    for X in (days[:, None], (days - days[0])[:, None], frame):
        with pytest.raises(ValueError, match=r"holds times.*timedelta64\(1"):
            EigenProRegressor().fit(X, y)
    with pytest.raises(ValueError, match="y holds times"):
        EigenProRegressor().fit(y[:, None], days - days[0])


@pytest.mark.parametrize("unit", ["us", "ms"])
def test_polars_datetime_inputs_raise_value_error(unit):
    hours = pl.int_range(20, eager=True)
    frame = pl.DataFrame({"when": hours.cast(pl.Datetime(unit)), "load": hours})
    with pytest.raises(ValueError, match="X holds times"):
        EigenProRegressor().fit(frame, np.arange(20.0))
    with pytest.raises(ValueError, match="y holds times"):
        EigenProRegressor().fit(frame[["load"]], frame["when"])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (EigenProRegressor(kernels.Gaussian(), gamma=1), "gamma=1"),
        (EigenProRegressor(RBF(), gamma=1), "gamma=1"),
        (EigenProRegressor(coef0=0), "coef0=0"),
        (KernelInterpolator(degree=1), "degree=1"),
        (KernelInterpolator("linear", degree=1), "degree=1"),
        (EigenProRegressor(condition_number=9, n_components=5), "n_components=5"),
    ],
)
def test_ignored_parameters_raise_value_error(rng, model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(*make_regression_data(rng))
