"""Converts targets and class labels to the columns that a fit regresses on."""

from numbers import Real
from typing import Any

import numpy as np
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets, type_of_target

from .._arrays import FLOAT64, HostArray, Index, InputMatrix
from .._preprocessing import Dataset, Task
from .._selection import DEFAULT_AUTO_RANGE
from .parameters import build_parameter_error, is_among


class TargetEncoder:
    """Encodes real-valued targets."""

    task: Task = "regression"
    auto_range = DEFAULT_AUTO_RANGE
    label_values: HostArray | None = None

    def __init__(self, y: HostArray) -> None:
        self.is_single_output, self.output_count = y.ndim == 1, y.size // len(y)
        self.attributes: dict[str, Any] = {}

    def build_dataset(
        self, X: InputMatrix, y: HostArray, weights: HostArray, groups: Index | None
    ) -> Dataset:
        targets, weights = self._encode_targets(y, weights)
        if targets.shape[1] != self.output_count:
            raise ValueError(
                f"y_val has {targets.shape[1]} columns, but y has {self.output_count}. "
                "Pass validation targets of the same form."
            )
        return Dataset(X, targets, weights, self.task, groups)

    def _encode_targets(
        self, y: HostArray, weights: HostArray
    ) -> tuple[HostArray, HostArray]:
        if y.dtype != FLOAT64:
            y = check_array(y.astype(FLOAT64), ensure_2d=False, input_name="y")
        return y.reshape(len(y), -1), weights


class ClassEncoder(TargetEncoder):
    """Encodes classes as -1 and +1, and multiplies the weights by ``class_weight``."""

    def __init__(self, y: HostArray, weights: HostArray, class_weight: Any) -> None:
        # The check takes a sixth of a small fit, and a few discrete labels pass it.
        if y.ndim > 1 or y.dtype.kind not in "biuU" or 2 * len(np.unique(y)) > len(y):
            check_classification_targets(y)
        is_multilabel = y.ndim == 2 and type_of_target(y) == "multilabel-indicator"
        if is_multilabel:
            self._classes, self.label_values = (
                np.arange(y.shape[1]),
                _find_label_values(y),
            )
            present = weights @ (y == self.label_values[1])
            totals = np.stack([weights.sum() - present, present])
        else:
            self._classes, labels = np.unique(
                column_or_1d(y, warn=True), return_inverse=True
            )
            totals = np.bincount(labels, weights)
        self.is_single_output = not is_multilabel and len(self._classes) <= 2
        self.output_count = 1 if self.is_single_output else len(self._classes)
        self.task = (
            "multilabel" if is_multilabel or self.is_single_output else "multiclass"
        )
        self.attributes = {"classes_": self._classes}
        self._class_weight = class_weight
        self._class_weights = _read_class_weight(class_weight, self._classes, totals)
        # Weights move a fit only through its ridge, which nears 1 as they diverge.
        used = self._class_weights[(totals > 0) & (self._class_weights > 0)]
        if not len(used):
            raise ValueError(
                f"class_weight={class_weight!r} gives every class the weight 0. Make "
                "one positive."
            )
        imbalance = 1 - used.min() / used.max()
        if imbalance:
            lowest = max(DEFAULT_AUTO_RANGE[0], float(f"{imbalance**2:.1g}"))
            self.auto_range = lowest, 1 / lowest

    def _encode_targets(
        self, y: HostArray, weights: HostArray
    ) -> tuple[HostArray, HostArray]:
        if self.label_values is not None:
            is_member = y.reshape(len(y), -1) == self.label_values[1]
            if is_member.shape[1] == self.output_count:
                absent, present = self._class_weights
                per_label = np.where(is_member, present, absent)
                # A product of many balancing weights would let a few samples dominate.
                combine: Any = (
                    np.max if is_among(self._class_weight, ("balanced",)) else np.prod
                )
                weights = weights * combine(per_label, axis=1)
            return 2.0 * is_member - 1, weights
        is_member = column_or_1d(y)[:, None] == self._classes
        if not is_member.any(axis=1).all():
            raise ValueError(
                f"y_val has classes that y lacks: {np.setdiff1d(y, self._classes)}. "
                "Remove those samples from it."
            )
        weights = weights * self._class_weights[is_member.argmax(axis=1)]
        return 2.0 * (
            is_member[:, -1:] if self.is_single_output else is_member
        ) - 1, weights


def _find_label_values(y: HostArray) -> HostArray:
    """Return the values that mean absent and present in a multilabel indicator."""
    lowest, highest = y.min(), y.max()
    if lowest == highest:
        lowest, highest = (0, highest) if highest > 0 else (lowest, 1)
    return np.array([lowest, highest], y.dtype)


def _read_class_weight(
    class_weight: Any, classes: HostArray, totals: HostArray
) -> HostArray:
    """Return a weight per class or, for labels, rows for absent and present."""
    if class_weight is None:
        return np.ones(totals.shape)
    if is_among(class_weight, ("balanced",)):
        mean = totals.sum(axis=0) / np.count_nonzero(totals, axis=0)
        return np.asarray(mean / np.where(totals > 0, totals, mean))
    if not isinstance(class_weight, dict) or not all(
        isinstance(w, Real) and 0 <= float(w) < np.inf for w in class_weight.values()
    ):
        raise build_parameter_error(
            "class_weight", class_weight, "None, 'balanced' or a dict of weights >= 0"
        )
    labels = classes.tolist()
    # A fold may lack a class, but a class that is also missed suggests a misspelling.
    if (unknown := class_weight.keys() - set(labels)) and set(
        labels
    ) - class_weight.keys():
        raise ValueError(
            f"class_weight names {sorted(unknown, key=str)}, but the classes are "
            f"{labels}. Use those as its keys."
        )
    weights = np.array([class_weight.get(label, 1.0) for label in labels], dtype=float)
    return weights if totals.ndim == 1 else np.stack([np.ones(len(weights)), weights])
