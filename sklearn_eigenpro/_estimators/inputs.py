"""Reads what users pass to ``fit`` and ``predict``."""

from numbers import Integral
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse
from sklearn.base import is_classifier
from sklearn.utils import assert_all_finite, check_array, check_X_y
from sklearn.utils.validation import check_non_negative, validate_data

from .._arrays import FLOAT64, HostArray, Index, InputMatrix, get_float_dtype
from .._preprocessing import (
    ColumnEncoder,
    convert_to_unit_vectors,
    explain_raw_columns,
    is_data_frame,
)
from ..backends import CupyBackend, is_device_array, move_to_host
from .parameters import build_parameter_error

_MAX_SMALL_QUERY_SIZE = 10_000


def read_samples(
    estimator: Any, X: Any, y: Any, reset: bool, columns: ColumnEncoder | None = None
) -> tuple[InputMatrix, Any]:
    """Validate X and y together, without converting the dtype of X.

    Training samples are left to ``require_finite_samples``, on their backend.
    """
    _reject_masks_and_times(y, "y", allows_times=is_classifier(estimator))
    options = {
        "accept_sparse": "csr",
        "multi_output": True,
        "ensure_all_finite": not reset,
    }
    if columns:
        X = columns.transform(read_raw_columns(estimator, X, reset=False))
        X, y = check_X_y(X, move_to_host(y), estimator=estimator, **options)
    else:
        with explain_raw_columns(X):
            _reject_masks_and_times(X, "X")
            X, y = validate_data(
                estimator, move_to_host(X), move_to_host(y), reset=reset, **options
            )
            X = _convert_objects(X)
    return _canonicalize_sparse(X), y.toarray() if sparse.issparse(y) else y


def read_raw_columns(estimator: Any, X: Any, reset: bool) -> Any:
    """Return X as a data frame or a 2-D array, with its shape and names validated."""
    if sparse.issparse(X):
        X = X.toarray()
    if isinstance(X, np.ma.MaskedArray):
        X = np.where(np.ma.getmaskarray(X), np.nan, X.data)
    if not is_data_frame(X) or 0 in X.shape:
        array = np.asarray(X := move_to_host(X))
        # NumPy would convert the numbers in a list that also has text.
        array = np.asarray(X, object) if array.dtype.kind in "US" else array
        X = check_array(array, dtype=None, ensure_all_finite=False, estimator=estimator)
    return validate_data(estimator, X, reset=reset, skip_check_array=True)


def require_finite_samples(
    estimator_name: str | None, X: InputMatrix, names: Any
) -> None:
    if not (is_device_array(X) and _is_finite_on_device(X)):
        with explain_raw_columns(X := move_to_host(X), names):
            assert_all_finite(X, estimator_name=estimator_name, input_name="X")


def read_queries(estimator: Any, X: Any) -> InputMatrix:
    """Validate X against the fitted model. CuPy arrays stay on their device."""
    columns = estimator._state.columns
    if estimator._state.is_spherical:
        vectors = convert_to_unit_vectors(
            validate_data(estimator, move_to_host(X), reset=False, accept_sparse="csr")
        )
        return CupyBackend().to_device(vectors) if is_device_array(X) else vectors
    if columns and not (
        is_device_array(X) and columns.is_identity and _is_finite_on_device(X)
    ):
        features = columns.transform(read_raw_columns(estimator, X, reset=False))
        assert_all_finite(features, input_name="X")
        return CupyBackend().to_device(features) if is_device_array(X) else features
    # Validation takes as long as predicting a few samples from a small model.
    if (
        type(X) is np.ndarray
        and X.dtype == FLOAT64
        and X.shape[1:] == (estimator.n_features_in_,)
        and 0 < X.size <= _MAX_SMALL_QUERY_SIZE
        and not hasattr(estimator, "feature_names_in_")
        and np.isfinite(X).all()
    ):
        return X
    # Invalid ones go to the host, for the usual message below.
    if is_device_array(X) and X.ndim == 2 and X.size and _is_finite_on_device(X):
        return validate_data(estimator, X, reset=False, skip_check_array=True)
    with explain_raw_columns(X):
        _reject_masks_and_times(X, "X")
        X = validate_data(estimator, move_to_host(X), reset=False, accept_sparse="csr")
        return _canonicalize_sparse(_convert_objects(X))


def read_weights(sample_weight: Any, sample_count: int) -> HostArray:
    """Return one float64 weight per sample."""
    if sample_weight is None:
        return np.ones(sample_count)
    _reject_masks_and_times(sample_weight, "sample_weight")
    if np.isscalar(sample_weight):
        sample_weight = np.full(sample_count, sample_weight)
    weights: HostArray = check_array(
        move_to_host(sample_weight),
        ensure_2d=False,
        dtype=FLOAT64,
        input_name="sample_weight",
    )
    if weights.shape != (sample_count,):
        raise ValueError(
            f"sample_weight has shape {weights.shape}, but X has {sample_count} "
            "samples. Pass one weight per sample."
        )
    check_non_negative(weights, "sample_weight")
    if not weights.any():
        raise ValueError(
            "sample_weight is zero for all samples. Make at least one weight positive."
        )
    # Dividing by weights this small would overflow, and they change nothing.
    return np.where(weights < 1e-150 * weights.max(), 0, weights)


def read_groups(groups: Any, sample_count: int) -> Index | None:
    """Return the groups as labels from 0, numbered in order of appearance."""
    if groups is None:
        return None
    values = check_array(
        move_to_host(groups), ensure_2d=False, dtype=None, input_name="groups"
    )
    if values.shape not in ((sample_count,), (sample_count, 1)):
        raise ValueError(
            f"groups has shape {values.shape}, but X has {sample_count} samples. Pass "
            "one label per sample."
        )
    try:
        _, first, labels = np.unique(
            values.ravel(), return_index=True, return_inverse=True
        )
    except TypeError as error:
        raise ValueError(
            f"groups has missing labels or labels of mixed types ({error}). Give every "
            "sample a label, of one type."
        ) from error
    if len(first) < 2:  # as in a training fold of LeaveOneGroupOut on two groups
        return None
    return np.argsort(np.argsort(first))[labels]


def read_centers(
    n_centers: Any, X: InputMatrix, is_precomputed: bool
) -> int | InputMatrix | None:
    """Return ``n_centers`` as None, a count, or points in the form of X."""
    if n_centers is None:
        return None
    if np.isscalar(n_centers):
        if not isinstance(n_centers, Integral) or int(n_centers) < 1:
            raise build_parameter_error(
                "n_centers", n_centers, "None, a positive integer or an array"
            )
        return int(n_centers)
    points = check_array(
        move_to_host(n_centers), accept_sparse="csr", input_name="n_centers"
    )
    if is_precomputed:
        raise ValueError(
            f"n_centers is an array of shape {points.shape}, which "
            'kernel="precomputed" cannot evaluate. Pass a count.'
        )
    if points.shape[1] != X.shape[1]:
        raise ValueError(
            f"n_centers has {points.shape[1]} features, but X has {X.shape[1]}. Pass "
            "points with the columns of X."
        )
    points = points.astype(get_float_dtype(points))
    if sparse.issparse(X):
        return sparse.csr_array(points)
    return points.toarray() if sparse.issparse(points) else points


def _convert_objects(X: InputMatrix) -> InputMatrix:
    """scikit-learn leaves the text in a polars data frame unconverted."""
    return check_array(X) if X.dtype == object else X


def _is_finite_on_device(X: InputMatrix) -> bool:
    numeric = X.dtype.kind in "biuf"
    return numeric and bool(np.isfinite([float(X.min()), float(X.max())]).all())


def _reject_masks_and_times(data: Any, name: str, allows_times: bool = False) -> None:
    """Reject what scikit-learn's checks would silently convert to other numbers."""
    if isinstance(data, np.ma.MaskedArray) and np.ma.is_masked(data):
        raise ValueError(
            f"{name} has {np.ma.count_masked(data)} masked values, and what lies under "
            "the mask is not data. Drop those samples, or impute the values."
        )
    types = [data.dtype] if hasattr(data, "dtype") else getattr(data, "dtypes", [])
    has_times = any(getattr(each, "kind", None) in ("m", "M") for each in types)
    # Other data frame libraries have no NumPy dtypes, and convert times to integers.
    if not all(hasattr(each, "kind") for each in types) or hasattr(data, "schema"):
        frame = nw.from_native(data, pass_through=True, allow_series=True)
        frame = frame.to_frame() if isinstance(frame, nw.Series) else frame
        if isinstance(frame, nw.DataFrame):
            has_times = any(each.is_temporal() for each in frame.schema.dtypes())
    if has_times and not allows_times:
        raise ValueError(
            f"{name} holds times (datetime64 or timedelta64), which have no unit as "
            "numbers. Choose one, as in (t - t.min()) / np.timedelta64(1, 'D')."
        )


def _canonicalize_sparse(X: InputMatrix) -> InputMatrix:
    """Return a sparse X as canonical CSR, with float data and 32-bit indices."""
    if not sparse.issparse(X):
        return X
    X = sparse.csr_array(X, dtype=get_float_dtype(X))
    if not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    if max(X.nnz, *X.shape) < 2**31:
        X.indices = X.indices.astype(np.int32, copy=False)
        X.indptr = X.indptr.astype(np.int32, copy=False)
    return X
