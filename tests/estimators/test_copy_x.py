"""``copy_X`` controls whether the model shares the training data with the caller."""

import os
import pickle

import numpy as np
import pytest

from sklearn_eigenpro import EigenProRegressor

from ..reference import assert_close, make_regression_data


@pytest.mark.parametrize("change", ["rewritten", "one element", "truncated", "touched"])
def test_predict_and_pickle_detect_modified_memmap_contents(rng, tmp_path, change):
    X, y = make_regression_data(rng, 900)
    np.save(path := tmp_path / "X.npy", X)
    os.utime(path, (0, 0))
    model = EigenProRegressor(copy_X=False).fit(np.load(path, mmap_mode="r"), y)
    if change == "touched":
        expected = model.predict(X)
        path.touch()
        assert_close(model.predict(X), expected)
        return
    if change == "truncated":
        os.truncate(path, 200)
    else:
        np.load(path, mmap_mode="r+")[(1, 1) if change == "one element" else ...] = 7
    for operation in (lambda: model.predict(X), lambda: pickle.dumps(model)):
        with pytest.raises(ValueError, match="changed since fit"):
            operation()


def test_modifying_shared_X_in_place_raises_value_error(rng):
    X, y = make_regression_data(rng)
    model = EigenProRegressor(copy_X=False).fit(X, y)
    X *= 2
    with pytest.raises(ValueError, match="changed since fit"):
        model.predict(X)
