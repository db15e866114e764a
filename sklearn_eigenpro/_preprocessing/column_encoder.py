"""Encodes raw columns as a finite matrix, without looking at the targets."""

import re
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np

from .._arrays import HostArray, Index
from .columns import Column, ColumnKind, is_data_frame, iter_columns

_MEDIAN_SAMPLE_SIZE = 5000
_MAX_UNIQUE_FRACTION = 0.7  # of the samples, above which a category is an identifier
_MIN_CYCLE_COUNT = 1.5  # a shorter span cannot tell a cycle from a trend
_DAYS_PER_YEAR = 365.2425

# Features that are derived from a column, given its values. Dates are in days.
_DERIVATIONS: dict[str, Callable[[HostArray], HostArray]] = {
    "is missing": np.isnan,
    "time of day": lambda days: (days % 1).round(6),
    "day of the week": lambda days: (np.floor(days) + 3) % 7,  # Monday is 0
    "day of the year": lambda days: np.floor(days) % _DAYS_PER_YEAR,
}
_CYCLE_DAYS = {
    "time of day": 1,
    "day of the week": 7,
    "day of the year": _DAYS_PER_YEAR,
}


@dataclass(eq=False)
class ColumnEncoder:
    """Gives one feature per column, followed by the derived features.

    A category becomes integer codes, by decreasing frequency. Its last code stands
    for unseen levels and for identifiers. Missing numbers become the median.
    """

    kinds: list[ColumnKind]
    levels: dict[int, list[Any]]
    """For each categorical column, the levels that have codes. None is missing."""
    derived: list[tuple[int, str]] = field(default_factory=list)
    """The column and the key in ``_DERIVATIONS`` of each derived feature."""
    medians: Any = None
    names: list[str] = field(default_factory=list)

    @classmethod
    def from_samples(cls, X: Any, indices: Index, names: list[str]) -> ColumnEncoder:
        """Fit to the rows of X at ``indices``."""
        encoder = cls(["number"] * X.shape[1], {}, names=names)
        for j, column in enumerate([] if _is_numeric_array(X) else iter_columns(X)):
            column = column._replace(
                values=column.values[indices], is_missing=column.is_missing[indices]
            )
            kind = column.infer_kind()
            if kind == "category" or (column.is_categorical and kind != "empty"):
                encoder.levels[j] = _choose_levels(column)
                kind = "category"
            encoder.kinds[j] = kind
        numbers = encoder._convert_columns(X)
        for j, kind in enumerate(encoder.kinds):
            encoder.derived += [
                (j, name) for name in _choose_derivations(numbers[indices, j], kind)
            ]
        subsample = numbers[indices[:: len(indices) // _MEDIAN_SAMPLE_SIZE + 1]]
        features = np.ma.masked_invalid(
            encoder._append_derived(subsample).astype(float)
        )
        # An actual value, so that the median of codes is a code.
        middle = features.count(axis=0) // 2
        ordered = np.sort(features.filled(np.inf), axis=0)
        encoder.medians = np.nan_to_num(
            ordered[middle, np.arange(len(middle))], posinf=0
        )
        return encoder

    def to_dict(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def transform(self, X: Any) -> HostArray:
        """Return the features. A numeric array with no gap is not copied."""
        features = self._append_derived(self._convert_columns(X))
        if features.dtype.kind == "f" and np.isnan(features.min()):
            return np.where(np.isnan(features), self.medians, features).astype(
                features.dtype
            )
        return features

    def find_gaps(self, X: Any) -> HostArray:
        """Return the mask of the values that ``transform`` imputes."""
        return np.asarray(np.isnan(self._convert_columns(X)))

    @property
    def is_identity(self) -> bool:
        """Whether finite numbers pass through unchanged."""
        return set(self.kinds) == {"number"} and not self.derived

    @property
    def sources(self) -> Index:
        """The column that each feature comes from."""
        return np.array([*range(len(self.kinds)), *(j for j, _ in self.derived)])

    @property
    def code_counts(self) -> Index:
        """The number of codes of each feature, or 0 if it is numeric."""
        counts = [len(self.levels.get(j, ())) + 1 for j in range(len(self.kinds))]
        counts += [7 * (name == "day of the week") for _, name in self.derived]
        # Two levels are treated as a number, as a boolean column is.
        return np.array([count * (count > 3) for count in counts])

    @cached_property
    def _codes(self) -> dict[int, tuple[dict[Any, int], float]]:
        """For each category, the codes of its levels and the code of other values."""
        return {
            j: (
                {level: code for code, level in enumerate(levels)},
                0.5 if len(levels) == 2 else len(levels),
            )
            for j, levels in self.levels.items()
        }

    def _convert_columns(self, X: Any) -> HostArray:
        """Return one number per value, which is NaN where a number is missing."""
        if _is_numeric_array(X) and set(self.kinds) == {"number"}:
            return np.asarray(X)
        out = np.zeros(X.shape)
        for j, column in enumerate(iter_columns(X)):
            if (kind := self.kinds[j]) == "empty":
                continue
            actual = column.infer_kind()
            if kind == "category":
                codes, other = self._codes[j]
                out[:, j] = [codes.get(each, other) for each in _read_labels(column)]
                seen = self.levels[j][:3], column.values[~column.is_missing][:3]
                is_text = [
                    {isinstance(x, str) for x in each if x is not None} for each in seen
                ]
                is_valid = (
                    not is_text[0]
                    or bool(is_text[0] & is_text[1])
                    or (out[:, j] != other).any()
                )
            elif is_valid := actual == kind:
                out[:, j] = column.to_numbers(kind)
            else:
                out[:, j] = np.nan
            if not is_valid and actual != "empty":
                raise ValueError(
                    f"Column {column.name!r} of X was a {kind} at fit, but now holds "
                    f"{column.values[~column.is_missing][0]!r}. Convert it to the type "
                    "that it had."
                )
            if np.isinf(out[:, j]).any():
                raise ValueError(
                    f"Column {column.name!r} of X holds infinity. Replace it by NaN or "
                    "by a finite number."
                )
        return out

    def _append_derived(self, numbers: HostArray) -> HostArray:
        derived = [_DERIVATIONS[name](numbers[:, j]) for j, name in self.derived]
        return np.column_stack([numbers, *derived]) if derived else numbers


def _is_numeric_array(X: Any) -> bool:
    return not is_data_frame(X) and X.dtype.kind in "biuf"


def _read_labels(column: Column) -> list[Any]:
    labels = column.to_labels()
    try:
        hash(tuple(labels))
    except TypeError as error:
        raise ValueError(
            f"Column {column.name!r} of X holds values that cannot be categories "
            f"({error}). Expand it into columns of numbers or text."
        ) from error
    return labels


def _choose_levels(column: Column) -> list[Any]:
    """Return the levels by decreasing frequency, without those of an identifier."""
    counts = Counter(_read_labels(column)).most_common()
    unique = [level for level, count in counts if count == 1]
    if len(unique) <= _MAX_UNIQUE_FRACTION * len(column.values):
        return [level for level, _ in counts]
    if re.fullmatch(
        r"[-+]?\d*\.\d+(e[-+]?\d+)?|\d{4}-\d\d-\d\d.*", str(unique[len(unique) // 2])
    ):
        warnings.warn(
            f"Column {column.name!r} of X is ignored as an identifier, since its type "
            "is text or mixed and "
            f"its values are distinct, such as {unique[len(unique) // 2]!r}. Convert "
            "it to numbers or dates.",
            stacklevel=2,
        )
    return [level for level, count in counts if count > 1]


def _choose_derivations(values: HostArray, kind: ColumnKind) -> list[str]:
    present = values[values == values]
    names = ["is missing"] * (len(values) - len(present) > 1)
    for name, period in _CYCLE_DAYS.items() if kind == "date" else ():
        if np.ptp(present) > _MIN_CYCLE_COUNT * period and np.ptp(
            _DERIVATIONS[name](present)
        ):
            names.append(name)
    return names
