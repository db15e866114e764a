"""Pickles of every format load. Run this module to save those of the current format."""

import io
import pickle
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone

from sklearn_eigenpro import EigenProClassifier, EigenProRegressor, KernelInterpolator
from sklearn_eigenpro._estimators.pickling import PICKLE_FORMAT
from sklearn_eigenpro.backends import NumpyBackend

from .reference import assert_close, make_regression_data

PICKLE_DIRECTORY = Path(__file__).parent / "pickles"


@cache
def fit_example_models():
    """Return (model, X, y, predictions) for each kind of fitted state."""
    X, y = make_regression_data(np.random.default_rng(0), 24, 3, outputs=2)
    labels = np.array(["a", "b", "c"])[np.arange(24) % 3]
    cases = [
        (EigenProRegressor(early_stopping=True, random_state=0), y),
        (EigenProRegressor("poly", n_centers=6, random_state=0), y[:, 0]),
        (EigenProClassifier("gaussian", class_weight="balanced"), labels),
        (EigenProClassifier(bandwidth=[1, 2, np.inf], backend=NumpyBackend()), y > 0),
        (KernelInterpolator("matern32"), y[:, 0]),
        # From format 2.
        (
            EigenProRegressor(
                "cv", metric="learn", alpha="cv_per_output", random_state=0
            ),
            y,
        ),
        (EigenProRegressor("linear"), y),
        # From format 3.
        (EigenProClassifier(metric="learn", random_state=0), y[:, 0] > 0),
        (EigenProRegressor("thin_plate_spline"), y),
        (EigenProRegressor(n_neighbors=8, random_state=0), y),
    ]
    return [(model.fit(X, t), X, t, model.predict(X + 0.1)) for model, t in cases]


@pytest.mark.parametrize("version", range(1, PICKLE_FORMAT + 1))
def test_released_models_load_whole(version):
    saved = pickle.loads((PICKLE_DIRECTORY / f"format_{version}.pickle").read_bytes())
    for (model, X, y, expected), (fresh, *_) in zip(
        saved, fit_example_models(), strict=False
    ):
        if expected.dtype.kind == "f":
            assert_close(model.predict(X + 0.1), expected)
        else:
            np.testing.assert_array_equal(model.predict(X + 0.1), expected)
        assert vars(fresh).keys() == vars(model).keys() - {"feature_importances_"}
        assert hasattr(model, "feature_importances_") == hasattr(fresh, "metric_")
        assert clone(model).fit(X, y).n_iter_ >= 1


def test_format_1_model_raises_value_error_for_uncertainty():
    regressor, _, classifier, *_ = pickle.loads(
        (PICKLE_DIRECTORY / "format_1.pickle").read_bytes()
    )
    X = regressor[1]
    assert regressor[0].predict_gradient(X).shape == (24, 2, 3)
    for method in (regressor[0].predict_interval, classifier[0].predict_proba):
        with pytest.raises(ValueError, match="Fit it again"):
            method(X)


def test_error_bars_and_probabilities_survive_saving(request):
    examples = fit_example_models()
    request.getfixturevalue("few_learning_steps")  # for the calibration's refits
    for model, X, *_ in examples:
        method = "predict_proba" if hasattr(model, "classes_") else "predict_interval"
        unused = pickle.loads(pickle.dumps(model))
        expected = np.array(getattr(model, method)(X + 0.1))
        for loaded in (unused, pickle.loads(pickle.dumps(model))):
            assert_close(np.array(getattr(loaded, method)(X + 0.1)), expected)


def test_pickle_references_only_public_classes():
    class_names = set()

    class RecordingUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            class_names.add(f"{module}.{name}")
            return super().find_class(module, name)

    X, y = make_regression_data(np.random.default_rng(0))
    others = [
        EigenProRegressor(bandwidth="cv").fit(sparse.csr_array(X), y),
        EigenProRegressor("chi2").fit(abs(X), y),
    ]
    RecordingUnpickler(io.BytesIO(pickle.dumps([fit_example_models(), others]))).load()
    assert {
        name for name in class_names if not name.startswith(("numpy", "scipy"))
    } == {
        "sklearn_eigenpro.EigenProClassifier",
        "sklearn_eigenpro.EigenProRegressor",
        "sklearn_eigenpro.KernelInterpolator",
        "sklearn_eigenpro.backends.NumpyBackend",
    }


def test_newer_format_raises_value_error():
    state = EigenProRegressor().__getstate__() | {"_format": PICKLE_FORMAT + 1}
    with pytest.raises(ValueError, match="newer"):
        EigenProRegressor().__setstate__(state)


if __name__ == "__main__":
    (PICKLE_DIRECTORY / f"format_{PICKLE_FORMAT}.pickle").write_bytes(
        pickle.dumps(fit_example_models())
    )
