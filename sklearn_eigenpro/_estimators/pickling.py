"""The pickle format, and migrations from earlier ones.

A pickle holds only built-in types, arrays and public classes, so that private code
can be renamed freely. ``PICKLE_KEYS`` maps each record's fields to their saved keys.
"""

from typing import Any

import numpy as np

from .._additive import AdditiveFunction
from .._linalg import ProjectionTrees
from .._model import LocalExpansion, PolynomialBasis, compute_linear_slopes
from .._preprocessing import ColumnEncoder
from .._problems import Checkpoint
from .._uncertainty import (
    Calibration,
    CalibrationSamples,
    IntervalModel,
    PosteriorData,
    ProbabilityLink,
)
from .state import FittedState

PICKLE_FORMAT = 3

# A key never changes within a format. A pair is a key with a nested record's type.
PICKLE_KEYS: dict[type, dict[str, str | tuple[str, type]]] = {
    FittedState: {
        "X_fit": "X_fit",
        "support": "support",
        "dual_coef": "dual_coef",
        "intercept": "intercept",
        "kernel_spec": "kernel_spec",
        "task": "task",
        "epoch_count": "epoch_count",
        "indices": "indices",
        "slopes": "slopes",
        "label_values": "label_values",
        "posterior_data": ("posterior_data", PosteriorData),
        "samples": ("samples", CalibrationSamples),
        "fold_parameters": "fold_parameters",
        "is_tuned": "is_tuned",
        "has_joint_trend": "has_joint_trend",
        "additive": ("additive", AdditiveFunction),
        "error_draws": ("error_draws", AdditiveFunction),
        "is_logistic": "is_logistic",
        "columns": ("columns", ColumnEncoder),
        "polynomial": ("polynomial", PolynomialBasis),
        "polynomial_coef": "polynomial_coef",
        "is_spherical": "is_spherical",
        "local_expansion": ("local_expansion", LocalExpansion),
        "calibration": ("calibration", Calibration),
    },
    LocalExpansion: {
        "trees": ("trees", ProjectionTrees),
        "bounds": "bounds",
        "members": "members",
        "coef": "coef",
        "scale": "scale",
        "centers": "centers",
    },
    ProjectionTrees: {"cuts": "cuts", "children": "children", "basis": "basis"},
    PolynomialBasis: {"factors": "factors", "center": "center", "scale": "scale"},
    AdditiveFunction: {"knots": "knots", "values": "values"},
    ColumnEncoder: {
        "kinds": "kinds",
        "levels": "levels",
        "derived": "derived",
        "medians": "medians",
        "names": "names",
    },
    PosteriorData: {
        "alpha": "alpha",
        "nugget": "nugget",
        "weights": "weights",
        "signal_std": "signal_std",
        "mean": "mean",
        "training_residuals": "training_residuals",
        "exact_dual_coef": "exact_dual_coef",
        "was_factored": "was_factored",
        "feature_range": "feature_range",
        "solver_error": "solver_error",
    },
    CalibrationSamples: {
        "indices": "indices",
        "positions": "positions",
        "targets": "targets",
        "weights": "weights",
        "groups": "groups",
        "reserved": "reserved",
    },
    Calibration: {
        "link": ("link", ProbabilityLink),
        "intervals": ("intervals", IntervalModel),
        "std_factor": "std_factor",
    },
    ProbabilityLink: {
        "is_multiclass": "is_multiclass",
        "softness": "softness",
        "knots": "knots",
        "slopes": "slopes",
        "biases": "biases",
        "frequencies": "frequencies",
        "shrinkage": "shrinkage",
    },
    IntervalModel: {
        "uses_posterior_std": "uses_posterior_std",
        "noise_std": "noise_std",
        "prediction_knots": "prediction_knots",
        "log_scales": "log_scales",
        "landmarks": "landmarks",
        "landmark_coef": "landmark_coef",
        "landmark_intercept": "landmark_intercept",
        "scores": "scores",
        "effective_counts": "effective_counts",
    },
    Checkpoint: {"support": "rows", "coef": "coef", "epoch_count": "epochs"},
}

_PUBLIC_STATE_KEYS = ("X_fit", "support", "dual_coef", "intercept")

# The estimator's private attributes that are saved, with their keys and types.
_RECORD_ATTRIBUTES = {
    "_state": ("_state", FittedState),
    "_checkpoint": ("_interrupted", Checkpoint),
}


def encode_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    """Convert an estimator's ``__dict__`` to the current format."""
    saved = {**attributes, "_format": PICKLE_FORMAT}
    for name, (key, _) in _RECORD_ATTRIBUTES.items():
        if name in saved:
            saved[key] = _encode_record(saved.pop(name))
    # joblib would save these arrays twice, and load them as different objects.
    for key in _PUBLIC_STATE_KEYS if "_state" in saved else ():
        if saved["_state"][key] is saved[f"{key}_"]:
            del saved["_state"][key]
    return saved


def decode_attributes(saved: dict[str, Any]) -> dict[str, Any]:
    """Convert a state of any format to an estimator's ``__dict__``."""
    attributes = dict(saved)
    if (version := attributes.pop("_format")) > PICKLE_FORMAT:
        raise ValueError(
            f"This model was saved by a newer sklearn_eigenpro, in pickle format "
            f"{version}. This version reads up to {PICKLE_FORMAT}. Upgrade to load it."
        )
    for migrate in _MIGRATIONS[version - 1 :]:
        migrate(attributes)
    if "_state" in attributes:
        public = {key: attributes[f"{key}_"] for key in _PUBLIC_STATE_KEYS}
        attributes["_state"] = public | attributes["_state"]
    for name, (key, record_type) in _RECORD_ATTRIBUTES.items():
        if key in attributes:
            attributes[name] = _decode_record(attributes.pop(key), record_type)
    return attributes


def _encode_record(record: Any) -> dict[str, Any] | None:
    if record is None:
        return None
    saved: dict[str, Any] = {}
    for name, key in PICKLE_KEYS[type(record)].items():
        value = getattr(record, name)
        saved |= (
            {key: value} if isinstance(key, str) else {key[0]: _encode_record(value)}
        )
    return saved


def _decode_record(saved: dict[str, Any] | None, record_type: type) -> Any:
    if saved is None:
        return None
    return record_type(
        **{
            name: saved.get(key)
            if isinstance(key, str)
            else _decode_record(saved.get(key[0]), key[1])
            for name, key in PICKLE_KEYS[record_type].items()
        }
    )


def _migrate_format_1(saved: dict[str, Any]) -> None:
    saved["metric"] = "euclidean"
    if "dual_coef_" in saved:
        saved |= {
            "tol_": saved["tol"],
            "_sums_to_zero": False,
            "_evidence": None,
            "_calibration": {},
        }
        saved["_kernel_spec"] = saved["_kernel_spec"] | {"metric": None}
        saved["kernel_"] = saved["_kernel_spec"]["kernel"]


def _migrate_format_2(saved: dict[str, Any]) -> None:
    saved |= {"trend": "auto", "n_neighbors": None}
    if "dual_coef_" not in saved:
        return
    evidence, calibration = saved.pop("_evidence"), saved.pop("_calibration")
    is_single_output, label_dtype = saved.pop("_flat"), saved.pop("_label_dtype", None)
    saved.pop("_class_weights", None)
    task = "multilabel" if is_single_output or label_dtype is not None else "multiclass"
    coef = saved["dual_coef_"].reshape(len(saved["support_"]), -1)
    saved["_state"] = state = {
        "kernel_spec": saved.pop("_kernel_spec"),
        "task": task if "classes_" in saved else "regression",
        "epoch_count": saved.pop("_epochs_run"),
        "label_values": None
        if label_dtype is None
        else np.arange(2).astype(label_dtype),
        "is_tuned": False,
        "has_joint_trend": (evidence or {}).get("free_intercept", False),
        "calibration": {},
    }
    if saved.pop("_sums_to_zero"):
        state["slopes"] = compute_linear_slopes(
            saved["X_fit_"], np.arange(len(coef)), coef
        )
    if evidence is None:
        return

    indices, targets, mean = (
        evidence["rows"],
        evidence["targets"],
        evidence["intercept"],
    )
    signal_std = calibration.get("amplitudes", np.ones(coef.shape[1]))
    if targets is not None:
        scale = abs(targets).max(axis=0) + np.finfo(float).tiny
        signal_std = (
            scale * abs((targets / scale * (coef[indices] / scale)).mean(axis=0)) ** 0.5
        )
        samples = np.arange(len(indices)), targets, evidence["weights"]
        if (separate := evidence["observations"]) and len(
            np.unique(separate[0])
        ) == len(indices):
            samples = separate[:3]
        state["samples"] = {
            "indices": indices[samples[0]],
            "positions": samples[0],
            "targets": samples[1] + mean,
            "weights": samples[2],
        }
    signal_std = np.where(signal_std > 0, signal_std, 1.0)
    state["indices"] = indices
    state["posterior_data"] = {
        **{key: evidence[key] for key in ("alpha", "nugget", "weights")},
        "signal_std": signal_std,
        "mean": mean,
        "training_residuals": evidence["misfit"],
        "was_factored": evidence["factored"],
    }
    if (inverse := calibration.get("inverse_temperature")) is not None:
        # With so large a softness, the link is linear in the scores.
        softness = np.full(len(inverse), 1e6)
        state["calibration"]["link"] = {
            "is_multiclass": task == "multiclass",
            "softness": softness,
            "knots": np.empty((len(inverse), 0)),
            "slopes": (inverse * softness * (2 if task == "multiclass" else 1))[
                :, None
            ],
            "biases": np.zeros((len(inverse), 1)),
            "shrinkage": 0 * inverse,
        }
    if "intervals" in calibration:
        noise, scores, weights = calibration["intervals"]
        levels = (np.arange(len(scores)) + 0.5) / len(scores)
        scores = np.quantile(
            scores / signal_std, levels, axis=0, weights=weights, method="inverted_cdf"
        )
        state["calibration"]["intervals"] = {
            "uses_posterior_std": True,
            "noise_std": signal_std * np.sqrt(noise),
            "prediction_knots": np.zeros((1, len(noise))),
            "log_scales": np.zeros((2, 1, len(noise))),
            "landmark_coef": np.zeros((0, len(noise))),
            "scores": np.concatenate([-scores[::-1], scores]),
            "effective_counts": np.full(len(noise), 2 * len(scores)),
        }


_MIGRATIONS = (_migrate_format_1, _migrate_format_2)
