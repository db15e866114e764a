"""Spline kernels, polynomial trends and the haversine metric."""

import pickle
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pykrige import OrdinaryKriging, UniversalKriging
from scipy import sparse
from scipy.interpolate import RBFInterpolator
from sklearn.base import clone
from sklearn.preprocessing import PolynomialFeatures

from sklearn_eigenpro import EigenProClassifier, EigenProRegressor, KernelInterpolator

from ..reference import assert_close

SPLINE_DEGREES = {"linear_spline": 0, "thin_plate_spline": 1, "cubic": 1, "quintic": 2}
# SciPy's name: ours, and the bandwidth for epsilon=1.
SCIPY_KERNELS = {
    "linear": ("linear_spline", 1),
    "thin_plate_spline": ("thin_plate_spline", 1),
    "cubic": ("cubic", 1),
    "quintic": ("quintic", 1),
    "multiquadric": ("multiquadric", 1),
    "inverse_multiquadric": ("inverse_multiquadric", 1),
    "inverse_quadratic": ("cauchy", 1),
    "gaussian": ("gaussian", 0.5**0.5),
}


def make_surface(rng, count, dimension=2):
    X = rng.random((count, dimension))
    return (
        X,
        np.sin(5 * X.sum(axis=1)) + X[:, 0],
        0.1 + 0.8 * rng.random((40, dimension)),
    )


def port_scipy_call(name, epsilon, smoothing, **parameters):
    kernel, factor = SCIPY_KERNELS[name]
    trend = "auto" if kernel in SPLINE_DEGREES else "constant"
    return EigenProRegressor(
        kernel, bandwidth=factor / epsilon, alpha=smoothing, trend=trend, **parameters
    )


@pytest.mark.parametrize("smoothing", [0, 0.01])
@pytest.mark.parametrize("name", SCIPY_KERNELS)
def test_direct_solve_matches_scipy(rng, name, smoothing):
    X, y, queries = make_surface(rng, 80)
    expected = RBFInterpolator(X, y, kernel=name, epsilon=6, smoothing=smoothing)
    assert_close(
        port_scipy_call(name, 6, smoothing).fit(X, y).predict(queries),
        expected(queries),
        1e-8,
    )


@pytest.mark.parametrize(
    ("solver", "name", "smoothing", "dimension"),
    [
        ("tree", "thin_plate_spline", 0, 2),
        ("tree", "thin_plate_spline", 30, 2),
        ("tree", "thin_plate_spline", 0, 3),
        ("tree", "multiquadric", 0, 2),
        ("block", "cubic", 0, 3),
        ("block", "quintic", 0.01, 2),
    ],
)
def test_iterative_solvers_match_scipy(rng, solver, name, smoothing, dimension):
    X, y, queries = make_surface(rng, 700, dimension)
    y = np.column_stack([y, y**2])
    expected = RBFInterpolator(X, y, kernel=name, epsilon=25, smoothing=smoothing)
    model = port_scipy_call(name, 25, smoothing, solver=solver, tol=1e-7).fit(X, y)
    assert model.converged_
    assert_close(model.predict(queries), expected(queries), 1e-6)


def test_weights_and_alphas_per_output_match_scipy(rng, backend):
    X, y, queries = make_surface(rng, 60)
    weights = rng.uniform(0.1, 3, 60)
    model = EigenProRegressor(
        "thin_plate_spline", bandwidth=1, alpha=[0.01, 1], backend=backend
    )
    predictions = model.fit(X, np.column_stack([y, y]), weights).predict(queries)
    for column, alpha in zip(predictions.T, model.alpha, strict=True):
        assert_close(
            column, RBFInterpolator(X, y, smoothing=alpha / weights)(queries), 1e-8
        )


@given(
    st.sampled_from(list(SPLINE_DEGREES)),
    st.integers(1, 3),
    st.integers(0, 99),
    st.sampled_from([0, 1.0]),
)
def test_polynomials_are_reproduced(kernel, dimension, seed, alpha):
    X, _, queries = make_surface(rng := np.random.default_rng(seed), 25, dimension)
    terms = PolynomialFeatures(SPLINE_DEGREES[kernel]).fit(X)
    coef = rng.standard_normal(terms.n_output_features_)
    model = EigenProRegressor(kernel, alpha=alpha).fit(X, terms.transform(X) @ coef)
    assert_close(model.predict(3 * queries), terms.transform(3 * queries) @ coef, 1e-8)
    assert model.rkhs_norm_ < 1e-6


@given(
    st.sampled_from(list(SPLINE_DEGREES)),
    st.floats(-6, 6),
    st.floats(-1e3, 1e3),
    st.sampled_from([1, "scale"]),
)
def test_splines_are_invariant_to_scale_and_translation(
    kernel, exponent, shift, bandwidth
):
    X, y, queries = make_surface(np.random.default_rng(0), 40)
    expected = KernelInterpolator(kernel).fit(X, y).predict(queries)
    model = KernelInterpolator(kernel, bandwidth=bandwidth).fit(
        (X + shift) * 10**exponent, y
    )
    assert_close(model.predict((queries + shift) * 10**exponent), expected, 1e-6)


def test_rkhs_norm_is_the_bending_energy():
    x = np.array([0, 1, 2.5, 3, 5])
    model = KernelInterpolator("cubic", bandwidth=1).fit(x[:, None], np.sin(x))
    grid, step = np.linspace(0, 5, 5001, retstep=True)
    curvatures = np.diff(model.predict(grid[:, None]), 2) / step**2
    # The Green's function of the fourth derivative is |x|³ / 12.
    assert model.rkhs_norm_**2 == pytest.approx(
        step * curvatures @ curvatures / 12, 1e-4
    )


@pytest.mark.parametrize("trend", ["constant", "linear", "drift"])
def test_kriging_matches_pykrige(rng, trend):
    X, y, queries = make_surface(rng, 50, 3)
    width = 3 if trend == "drift" else 2
    model = EigenProRegressor(
        bandwidth=[0.4, 0.4, np.inf][:width],
        alpha=0.05,
        trend=trend.replace("drift", "linear"),
    )
    means, stds = model.fit(X[:, :width], y).predict(
        queries[:, :width], return_std=True
    )
    sill, nugget = model.signal_variance_, 0.05 * model.signal_variance_
    arguments = (
        *X.T[:2],
        y,
        "exponential",
        {"psill": sill, "range": 1.2, "nugget": nugget},
    )
    if trend == "constant":
        expected = OrdinaryKriging(*arguments).execute("points", *queries.T[:2])
    else:
        terms = ["regional_linear", "specified"][: width - 1]
        peer = UniversalKriging(
            *arguments, drift_terms=terms, specified_drift=[X[:, 2]]
        )
        expected = peer.execute(
            "points", *queries.T[:2], specified_drift_arrays=list(queries.T[2:width])
        )
    assert_close(means, np.asarray(expected[0]), 1e-9)
    assert_close(stds**2 + nugget, np.asarray(expected[1]), 1e-9)


def test_samples_that_differ_only_in_the_drift_stay_distinct(rng):
    X = np.column_stack([np.repeat(rng.random(15), 2), rng.random(30)])
    model = EigenProRegressor(bandwidth=[0.3, np.inf], trend="linear", alpha=1e-6)
    model.fit(X, np.sin(6 * X[:, 0]) + 4 * X[:, 1])
    assert_close(model.predict_gradient(X)[:, 1], np.full(30, 4.0), 1e-4)


@pytest.mark.parametrize(
    ("X", "parameters", "message"),
    [
        (np.eye(2), {}, "Too few samples"),
        (np.arange(10.0)[:, None] * [1, 2], {}, "collinear"),
        (sparse.csr_array(np.eye(5, 2)), {}, "requires dense X"),
        (np.eye(5, 2), {"trend": "constant"}, 'at least trend="linear"'),
        (np.eye(5, 2), {"fit_intercept": False}, "fit_intercept=False"),
        (np.eye(5, 2), {"metric": "learn"}, "learned metric"),
        (np.eye(5, 2), {"n_centers": 2}, "positive definite"),
        (np.eye(5, 2) * 50, {"metric": "haversine"}, "degrees"),
        (np.eye(5, 3), {"metric": "haversine"}, "two features"),
        (np.eye(5, 2), {"metric": "haversine", "bandwidth": "learn"}, "one bandwidth"),
    ],
)
def test_invalid_input_raises_value_error(X, parameters, message):
    with pytest.raises(ValueError, match=message):
        EigenProRegressor("thin_plate_spline", **parameters).fit(
            X, np.arange(X.shape[0])
        )


def test_kernel_search_scores_splines_by_exact_leave_one_out(rng):
    X, y, _ = make_surface(rng, 40)
    y += 30 * X[:, 1]
    model = KernelInterpolator("cv").fit(X, y)
    results = model.cv_results_
    spline = KernelInterpolator("cubic").fit(X, y)
    expected = np.mean((spline.predict_leave_one_out() - y) ** 2)
    assert results["mean_squared_error"][results["kernel"] == "cubic"] == pytest.approx(
        [expected]
    )
    assert "cubic" not in clone(model).fit(X[:, [0, 0]], y).cv_results_["kernel"]


def test_learned_bandwidths_make_a_spline_anisotropic(rng):
    X = rng.random((100, 2))
    model = EigenProRegressor(
        "thin_plate_spline", bandwidth="learn", alpha="cv", random_state=0
    )
    bandwidths = model.fit(X, np.sin(12 * X[:, 0]) + X[:, 1] ** 2).bandwidth_
    assert bandwidths[1] > 3 * bandwidths[0]


def test_spline_has_calibrated_intervals_and_probabilities(rng):
    X, y, _ = make_surface(rng, 1400)
    y += 0.3 * rng.standard_normal(len(y))
    lower, upper = (
        EigenProRegressor("thin_plate_spline")
        .fit(X[:400], y[:400])
        .predict_interval(X[400:])
    )
    assert 0.86 < np.mean((lower < y[400:]) & (y[400:] < upper)) < 0.95
    classifier = EigenProClassifier("thin_plate_spline").fit(X[:400], y[:400] > 0.5)
    confidence = classifier.predict_proba(X[400:]).max(axis=1).mean()
    assert confidence == pytest.approx(
        classifier.score(X[400:], y[400:] > 0.5), abs=0.04
    )


@pytest.mark.parametrize(
    ("kernel", "dtype"), [("matern32", np.float32), ("quintic", float)]
)
def test_haversine_has_no_seam(kernel, dtype):
    X = np.radians(np.mgrid[-90:91:15, -180:181:15].reshape(2, -1).T).astype(dtype)

    def compute_heights(angles):
        latitude, longitude = angles.astype(float).T
        return np.round(
            np.exp(np.cos(latitude) * np.sin(longitude + 1) + np.sin(latitude)), 5
        )

    model = KernelInterpolator(kernel, metric="haversine")
    with warnings.catch_warnings(action="ignore"):  # rounded targets at a pole differ
        model = pickle.loads(pickle.dumps(model.fit(X, compute_heights(X))))
    assert len(model.support_) == 11 * 24 + 2
    queries = np.radians([[10, 179.0], [10, -179], [10, 181], [88, 5], [-89, -100]])
    assert_close(model.predict(queries), compute_heights(queries), 1e-3)
    steps = 1e-5 * np.eye(2)
    slopes = [
        model.predict(queries + step) - model.predict(queries - step) for step in steps
    ]
    assert_close(model.predict_gradient(queries), np.transpose(slopes) / 2e-5, 1e-5)


def test_intervals_cover_targets_that_the_trend_fits_exactly(rng):
    X = rng.standard_normal((600, 2))
    y = X @ [0.3, -1.7] + 0.1
    model = KernelInterpolator("thin_plate_spline").fit(X[:300], y[:300])
    lower, upper = model.predict_interval(X[300:])
    assert ((lower <= y[300:]) & (y[300:] <= upper)).all()
    assert (upper - lower).max() < 1e-11
