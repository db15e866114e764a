"""``metric="learn"`` on raw data frames: column types, the trend and its outputs."""

import pickle
from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.special import expit
from sklearn.inspection import permutation_importance
from sklearn.metrics import log_loss

from sklearn_eigenpro import EigenProClassifier, EigenProRegressor
from sklearn_eigenpro._estimators.effects import describe_effects
from sklearn_eigenpro._preprocessing import ColumnEncoder
from sklearn_eigenpro.plot import EffectsDisplay

from ..model.test_gradients import compute_finite_differences
from ..reference import assert_close, compute_coverage

TRAIN, TEST = slice(260), slice(260, None)
NOISE_STD = 0.3


@cache
def make_sales():
    """Return a frame with each kind of column, its noise-free target, and y."""
    rng, n = np.random.default_rng(0), 1500
    area, city = rng.lognormal(4, 0.5, n), rng.integers(4, size=n)
    is_new, days = rng.random(n) < 0.4, rng.integers(400, size=n)
    rooms = rng.integers(1, 6, n).astype(float)
    rooms[rng.random(n) < 0.2] = np.nan
    frame = pd.DataFrame(
        {
            "area": area,
            "city": np.array(["north", "south", "east", "west"])[city],
            "is_new": is_new,
            "sold": pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D"),
            "listed": pd.to_timedelta(rng.integers(90, size=n), "D"),
            "rooms": rooms,
            "id": [f"sale {i}" for i in range(n)],
            "blank": np.nan,
        }
    )
    signal = 2 * (np.log(area) - 4) * (1 + is_new) + np.array([0, 1, -1, 0.5])[city]
    signal += (days % 7 >= 5) + np.isnan(rooms)
    return frame, signal, signal + NOISE_STD * rng.standard_normal(n)


def fit_regressor(frame, **parameters):
    model = EigenProRegressor(**{"metric": "learn", "random_state": 0} | parameters)
    return model.fit(frame[TRAIN], make_sales()[2][TRAIN])


@cache
def fit_sales_model():
    return fit_regressor(make_sales()[0])


def convert_to_polars(frame):
    return pl.DataFrame(
        {
            name: column.tolist() if column.dtype == "str" else column.to_numpy()
            for name, column in frame.items()
        },
        nan_to_null=True,
    )


def encode_frame(frame):
    return ColumnEncoder.from_samples(frame, np.arange(500), []).transform(frame)


@pytest.mark.usefixtures("small_learning_batches")
def test_raw_frame_is_fitted_close_to_the_noise_level(backend):
    frame, signal, _ = make_sales()
    predictions = fit_regressor(frame, backend=backend).predict(frame[TEST])
    assert np.std(predictions - signal[TEST]) < NOISE_STD


CONVERSIONS = {
    "nullable": lambda frame: frame.convert_dtypes(),
    "object": lambda frame: frame.astype(object),
    "array": lambda frame: frame.to_numpy(),
    "polars": convert_to_polars,
    "polars categorical": lambda frame: convert_to_polars(frame).cast(
        {"city": pl.Categorical, "sold": pl.Date}
    ),
    "reordered": lambda frame: frame.astype(
        {"city": pd.CategoricalDtype(["west", "north", "east", "south"], ordered=True)}
    ),
    "renamed": lambda frame: frame.assign(city=frame["city"].str[::-1]),
    "units": lambda frame: frame.astype(
        {"sold": "datetime64[ns]", "listed": "timedelta64[ms]", "is_new": "int8"}
    ),
    "period": lambda frame: frame.assign(sold=frame["sold"].dt.to_period("D")),
    "time zone": lambda frame: frame.assign(
        sold=frame["sold"].dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")
    ),
}


@pytest.mark.parametrize("conversion", CONVERSIONS)
def test_features_do_not_depend_on_the_representation(conversion):
    frame = make_sales()[0]
    assert_close(encode_frame(CONVERSIONS[conversion](frame)), encode_frame(frame))


def test_model_fitted_on_pandas_predicts_from_polars():
    frame, model = make_sales()[0][TEST], fit_sales_model()
    assert_close(model.predict(convert_to_polars(frame)), model.predict(frame))


def test_loss_does_not_depend_on_a_columns_unit():
    frame, _, y = make_sales()
    rescaled = frame.assign(area=1e6 * frame["area"] - 7)
    assert 1 - fit_regressor(rescaled).score(rescaled[TEST], y[TEST]) == pytest.approx(
        1 - fit_sales_model().score(frame[TEST], y[TEST]), rel=0.01
    )


@pytest.mark.parametrize("name", make_sales()[0].columns)
def test_gap_that_first_appears_at_predict_is_imputed(name):
    row = make_sales()[0][-1:].assign(**{name: None})
    assert abs(fit_sales_model().predict(row)[0]) < 8


def test_unseen_level_is_predicted_within_the_seen_levels():
    rows = make_sales()[0].iloc[[-1] * 3].assign(city=["east", "elsewhere", "south"])
    assert (np.diff(fit_sales_model().predict(rows)) > 0).all()


@pytest.mark.parametrize(
    ("name", "value"),
    [("area", "large"), ("area", np.inf), ("sold", 5), ("city", 3), ("is_new", "yes")],
)
def test_changed_column_raises_value_error_with_its_name(name, value):
    with pytest.raises(ValueError, match=f"Column '{name}'"):
        fit_sales_model().predict(make_sales()[0][:2].assign(**{name: value}))


@pytest.mark.parametrize("name", ["city", "sold", "rooms"])
@pytest.mark.parametrize("convert", [pd.DataFrame, convert_to_polars])
def test_raw_column_without_learned_metric_names_column_and_setting(name, convert):
    frame, _, y = make_sales()
    with pytest.raises(ValueError, match=f"Column '{name}'.*metric=\"learn\""):
        EigenProRegressor().fit(convert(frame[["area", name]]), y)


def test_categorical_dtype_without_learned_metric_names_the_column():
    frame, _, y = make_sales()
    with pytest.raises(ValueError, match="Column 'city'"):
        EigenProRegressor().fit(frame[["area", "city"]].astype({"city": "category"}), y)


def test_intervals_cover_with_an_id_column():
    frame, _, y = make_sales()
    fit_sales_model().predict_interval(frame[:1])  # so that it is calibrated only once
    model = pickle.loads(pickle.dumps(fit_sales_model()))
    coverage = compute_coverage(model, frame[TEST], y[TEST]).mean()
    assert coverage == pytest.approx(0.9, abs=0.05)


@pytest.mark.parametrize("change", [{"area": np.nan}, {"city": "elsewhere"}], ids=str)
def test_intervals_widen_for_gaps_and_unseen_levels(change):
    frame, _, y = make_sales()
    assert (
        compute_coverage(
            fit_sales_model(), frame[TEST].assign(**change), y[TEST]
        ).mean()
        > 0.8
    )


def test_std_covers_the_noise_free_function():
    frame, signal, _ = make_sales()
    mean, std = fit_sales_model().predict(frame[TEST], return_std=True)
    assert np.mean(abs(mean - signal[TEST]) < 1.96 * std) > 0.9
    assert np.median(std) < 2 * NOISE_STD


def test_levels_seen_once_keep_their_effect(rng):
    levels, effects = rng.integers(200, size=1300), rng.standard_normal(200)
    frame = pd.DataFrame({"store": levels.astype(str), "x": rng.standard_normal(1300)})
    y = effects[levels] + frame["x"] + 0.1 * rng.standard_normal(1300)
    model = EigenProRegressor(metric="learn", random_state=0).fit(frame[:300], y[:300])
    assert model.score(frame[300:], y[300:]) > 0.82


def test_outlier_does_not_become_the_effect_of_its_rare_level(rng):
    frame = pd.DataFrame({"x": rng.random(200), "kind": rng.choice(list("abc"), 200)})
    y = frame["x"].to_numpy() + 0.1 * rng.standard_normal(200)
    frame.loc[0, "kind"], y[0] = "rare", -5
    model = EigenProRegressor(metric="learn", random_state=0).fit(frame, y)
    effects = dict(zip(*describe_effects(model, 0)[1]["kind"], strict=True))
    assert abs(effects["rare"]) < 0.5


def test_linear_effect_continues_beyond_the_training_range(rng):
    t = np.arange(130.0)[:, None]
    y = 0.05 * t[:, 0] + 0.1 * rng.standard_normal(130)
    model = EigenProRegressor(metric="learn", random_state=0).fit(t[:100], y[:100])
    assert model.score(t[100:], y[100:]) > 0.8


def test_importances_do_not_depend_on_the_outputs_units(rng):
    X = rng.standard_normal((100, 2))
    y = (X + 0.1 * rng.standard_normal(X.shape)) * [1, 1000]
    model = EigenProRegressor(metric="learn", random_state=0).fit(X, y)
    assert model.feature_importances_ == pytest.approx([0.5, 0.5], abs=0.05)


def test_numbers_read_as_text_give_a_warning():
    with pytest.warns(UserWarning, match="'area' of X is ignored"):
        encode_frame(make_sales()[0].astype({"area": str}))


def test_std_covers_the_error_where_the_trend_is_extrapolated(rng):
    X, queries = rng.random((100, 2)), np.array([[2, 0.5], [50, 0.5]])
    y = X @ [3, 1] + 0.05 * rng.standard_normal(100)
    model = EigenProRegressor(metric="learn", random_state=0).fit(X, y)
    mean, std = model.predict(queries, return_std=True)
    assert (abs(mean - queries @ [3, 1]) < 2 * std).all()


def test_gradient_has_one_entry_per_column(backend):
    frame = make_sales()[0]
    model = fit_regressor(frame, backend=backend, metric=fit_sales_model().metric_)
    rows = frame[-20:]
    expected = compute_finite_differences(
        lambda area: model.predict(rows.assign(area=area[:, 0])),
        rows[["area"]].to_numpy(),
    )
    gradient = model.predict_gradient(rows)
    assert gradient.shape == rows.shape
    assert_close(gradient[:, :1], expected, 1e-3)
    assert not gradient[:, 1].any()


def test_importances_agree_with_permutation_importance():
    frame, _, y = make_sales()
    model = fit_sales_model()
    expected = permutation_importance(
        model, frame[TEST], y[TEST], n_repeats=2, random_state=0
    ).importances_mean
    np.testing.assert_allclose(
        model.feature_importances_, expected / expected.sum(), atol=0.04
    )


def test_reused_metric_gives_the_same_model():
    frame, model = make_sales()[0], fit_sales_model()
    reused = fit_regressor(frame, metric=model.metric_, random_state=1)
    assert_close(reused.predict(frame[TEST]), model.predict(frame[TEST]), 1e-6)
    with pytest.raises(ValueError, match="learned on the columns"):
        fit_regressor(frame.drop(columns="id"), metric=model.metric_)


def test_warm_start_keeps_the_metric_and_fits_new_samples():
    frame, _, y = make_sales()
    model = pickle.loads(pickle.dumps(fit_sales_model())).set_params(warm_start=True)
    model.fit(frame[:900], y[:900])
    assert_close(model.metric_["values"], fit_sales_model().metric_["values"])
    test_data = frame[900:], y[900:]
    assert model.score(*test_data) > fit_sales_model().score(*test_data)


@pytest.mark.parametrize("has_groups", [False, True])
@pytest.mark.usefixtures("small_learning_batches")
def test_model_without_trend_takes_raw_frames(has_groups):
    frame, _, y = make_sales()
    model = EigenProRegressor(metric="learn", fit_intercept=has_groups, random_state=0)
    groups = np.arange(TRAIN.stop) // 2 if has_groups else None
    assert (
        model.fit(frame[TRAIN], y[TRAIN], groups=groups).score(frame[TEST], y[TEST])
        > 0.75
    )


def test_samples_of_zero_weight_change_nothing():
    frame, _, y = make_sales()
    is_kept = np.arange(400) < TRAIN.stop
    model = EigenProRegressor(metric="learn", random_state=0)
    model.fit(frame[:400], np.where(is_kept, y[:400], 1e6), is_kept)
    assert_close(model.predict(frame[TEST]), fit_sales_model().predict(frame[TEST]))


def test_binary_scores_are_calibrated_log_odds(rng):
    frame, signal, _ = make_sales()
    probabilities = expit(signal - 1)
    y = rng.random(len(signal)) < probabilities
    model = EigenProClassifier(metric="learn", random_state=0).fit(frame[:500], y[:500])
    limit = 1.1 * log_loss(y[500:], probabilities[500:])
    assert log_loss(y[500:], model.predict_proba(frame[500:])) < limit
    assert log_loss(y[500:], expit(model.decision_function(frame[500:]))) < limit
    assert model.history_["train_error"][-1] == pytest.approx(
        1 - model.score(frame[:500], y[:500])
    )


@pytest.mark.usefixtures("small_learning_batches")
def test_category_with_thousands_of_levels_is_fitted(rng):
    levels, effects = rng.integers(1200, size=6000), rng.standard_normal(1200)
    frame = pd.DataFrame({"store": pd.Categorical(levels)})
    y = effects[levels] + 0.3 * rng.standard_normal(6000)
    model = EigenProRegressor(metric="learn", random_state=0)
    assert model.fit(frame[:5000], y[:5000]).score(frame[5000:], y[5000:]) > 0.7


def test_effects_display_ranks_columns_and_draws_their_effects():
    display = EffectsDisplay.from_estimator(fit_sales_model(), 2)
    assert [ax.get_title() for ax in display.axes_] == ["", "area", "city"]
    effects = dict(zip(*display.effects["city"], strict=True))
    assert effects["south"] - effects["east"] == pytest.approx(2, abs=0.4)
    with pytest.raises(ValueError, match="price"):
        display.plot(["price"])


def test_levels_survive_missing_values_and_a_change_of_unit(rng):
    codes = rng.integers(4, size=(2, 60))
    days = pd.to_datetime("2020-01-01") + pd.to_timedelta(codes[1], "D")
    frame = pd.DataFrame({"key": 2**60 + codes[0], "day": days.as_unit("ns")}).astype(
        "category"
    )
    model = EigenProRegressor(metric="learn", random_state=0).fit(
        frame, (codes % 3).sum(axis=0)
    )
    queries = frame.assign(day=pd.Categorical(days.as_unit("s")))
    queries.loc[0, "key"] = np.nan
    assert_close(model.predict(queries)[1:], model.predict(frame)[1:])
