"""Validates and parses the constructor parameters."""

import re
from collections.abc import Mapping
from math import inf, isfinite
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from .._arrays import FLOAT32
from .._model import TREND_DEGREES
from .._solvers import SOLVERS

Parameters = Mapping[str, Any]

# name: (type, lowest, whether the lowest is allowed, bound above, other values allowed)
_NUMERIC_RANGES: dict[str, tuple[type, float, bool, float, tuple[object, ...]]] = {
    "gamma": (Real, 0, False, inf, (None, "scale", "auto")),
    "degree": (Real, 0, True, inf, ()),
    "coef0": (Real, -inf, False, inf, ()),
    "alpha": (Real, 0, True, inf, ("auto", "cv", "cv_per_output")),
    "tol": (Real, 0, True, inf, ("auto",)),
    "max_iter": (Integral, 1, True, inf, ()),
    "batch_size": (Integral, 1, True, inf, ("auto",)),
    "n_components": (Integral, 0, True, inf, ("auto",)),
    "subsample_size": (Integral, 1, True, inf, ("auto",)),
    "learning_rate": (Real, 0, False, inf, ("auto",)),
    "condition_number": (Real, 1, True, inf, ("auto",)),
    "validation_fraction": (Real, 0, False, 1, ()),
    "n_iter_no_change": (Integral, 1, True, inf, ()),
    "n_neighbors": (Integral, 2, True, inf, (None,)),
    "verbose": (Integral, 0, True, inf, ("auto",)),
    "random_state": (Integral, 0, True, inf, (None,)),
}
_CHOICES: dict[str, tuple[object, ...]] = {
    "solver": SOLVERS,
    "trend": ("auto", *TREND_DEGREES),
    "fit_intercept": (True, False),
    "early_stopping": (True, False),
    "warm_start": (True, False),
    "copy_X": (True, False),
    "stop_at_zero_error": (True, False),
}
SOLVER_OPTION_TYPES: dict[str, type] = {
    "batch_size": int,
    "n_components": int,
    "subsample_size": int,
    "learning_rate": float,
    "condition_number": float,
}
_APPROXIMATIONS = "n_neighbors", "n_centers"
_SCALARS = (str, float, int, type(None), np.generic)
_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def check_parameters(parameters: Parameters) -> None:
    """Raise a ValueError that names the first parameter out of range."""
    for name, value in parameters.items():
        if (
            name == "metric"
            and not is_among(value, ("euclidean", "haversine", "learn"))
            and not (isinstance(value, dict) and "columns" in value)
        ):
            raise build_parameter_error(
                name,
                value,
                "'euclidean', 'haversine', 'learn' or the metric_ of a model fitted by "
                "this version",
            )
        if name in _CHOICES and not is_among(value, _CHOICES[name]):
            raise build_parameter_error(
                name, value, " or ".join(map(repr, _CHOICES[name]))
            )
        if name == "alpha" and not np.isscalar(value) and np.ndim(value) <= 1:
            for each in np.ravel(value).tolist():
                _check_number(name, [each] if isinstance(each, str) else each)
        elif name in _NUMERIC_RANGES and not isinstance(value, np.random.RandomState):
            _check_number(name, value)
    if parameters["early_stopping"] and parameters["solver"] == "direct":
        raise ValueError(
            'early_stopping=True needs epochs, and solver="direct" has none. Use '
            'solver="auto".'
        )
    alpha = parameters["alpha"]
    if (np.size(alpha) > 1 or is_among(alpha, ("cv_per_output",))) and (
        parameters["early_stopping"]
        or any(parameters[name] is not None for name in _APPROXIMATIONS)
    ):
        raise ValueError(
            f"alpha={alpha!r} gives an alpha for each output, which cannot be combined "
            "with early_stopping, n_neighbors or n_centers. Give one alpha, or wrap "
            "the model in MultiOutputRegressor."
        )
    for name in _APPROXIMATIONS:
        if parameters[name] is not None:
            _check_approximation(name, parameters)


def build_parameter_error(name: str, value: object, expected: str) -> ValueError:
    """Return the error for a parameter with a value that it cannot take."""
    return ValueError(f"The {name!r} parameter must be {expected}. Got {value!r}.")


def is_among(value: object, options: tuple[object, ...]) -> bool:
    """Like ``in``, but safe for arrays."""
    return isinstance(value, _SCALARS) and value in options


def is_metric_learned(metric: object) -> bool:
    """Return whether ``metric`` is "learn", or the result of it."""
    return not is_among(metric, ("euclidean", "haversine"))


def parse_max_memory(max_memory: object) -> int | None:
    """Return ``max_memory`` in bytes, or None for "auto"."""
    if is_among(max_memory, ("auto",)):
        return None
    size = max_memory
    if isinstance(size, str) and (
        match := re.fullmatch(r"(\d+\.?\d*) *([kmgt]?)(i?)b?", size.strip().lower())
    ):
        size = float(match[1]) * (1024 if match[3] else 1000) ** _UNITS[match[2]]
    if isinstance(size, Real) and isfinite(size) and float(size) >= 1:
        return int(float(size))
    raise build_parameter_error(
        "max_memory", max_memory, "'auto', bytes, or a size such as '8GB'"
    )


def draw_seed(random_state: Any) -> int:
    """Return an integer seed for scikit-learn's ``random_state``."""
    if isinstance(random_state, Integral):
        return int(random_state)
    return int(check_random_state(random_state).randint(2**31 - 1))


def _check_approximation(approximation: str, parameters: Parameters) -> None:
    for name in ("solver", *SOLVER_OPTION_TYPES):
        if parameters[name] != "auto":
            raise ValueError(
                f"{approximation} has a solver of its own, which would ignore "
                f'{name}={parameters[name]!r}. Use {name}="auto".'
            )
    if approximation == "n_centers" and parse_dtype(parameters["dtype"]) == FLOAT32:
        raise ValueError(
            'n_centers requires float64 factors, but dtype="float32". Use dtype="auto".'
        )
    if approximation == "n_neighbors" and parameters["n_centers"] is not None:
        raise ValueError(
            "n_neighbors and n_centers select different models. Give only one of them."
        )
    if approximation == "n_neighbors" and is_among(
        parameters["kernel"], ("precomputed",)
    ):
        raise ValueError(
            'n_neighbors partitions the features, which kernel="precomputed" lacks. '
            "Pass "
            "the features, and the kernel as a callable k(X, Z)."
        )


def parse_dtype(dtype: Any) -> np.dtype[Any] | None:
    if is_among(dtype, ("auto",)):
        return None
    if dtype in ("float32", "float64", np.float32, np.float64):
        return np.dtype(dtype)
    raise build_parameter_error("dtype", dtype, "'auto', 'float32' or 'float64'")


def _check_number(name: str, value: Any) -> None:
    kind, lowest, is_closed, bound, others = _NUMERIC_RANGES[name]
    if is_among(value, others):
        return
    number: Any = value
    if isinstance(value, kind) and (
        lowest < number < bound or (is_closed and number == lowest)
    ):
        return
    interval = f"{'[' if is_closed else '('}{lowest}, {bound})"
    expected = f"{'an integer' if kind is Integral else 'a number'} in {interval}"
    expected += ", one for each output," * (name == "alpha")
    raise build_parameter_error(
        name, value, " or ".join([expected, *map(repr, others)])
    )
