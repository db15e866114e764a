"""Reads the columns of a data frame or an array, whatever their types."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date, datetime, time, timedelta
from numbers import Number
from typing import Any, Literal, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse

from .._arrays import HostArray

type ColumnKind = Literal["number", "date", "duration", "category", "empty"]

_KIND_OF_DTYPE: dict[str, ColumnKind] = {
    **dict.fromkeys("biuf", "number"),
    "M": "date",
    "m": "duration",
}
_TYPES_OF_KIND: dict[ColumnKind, Any] = {
    "duration": timedelta | np.timedelta64,
    "date": date | np.datetime64,
    "number": Number | np.bool_,
}


class Column(NamedTuple):
    name: Any
    values: HostArray
    is_missing: HostArray
    is_categorical: bool = False
    """Whether its dtype declares it a category, even if the values are numbers."""

    @classmethod
    def from_values(
        cls, name: Any, values: HostArray, is_categorical: bool = False
    ) -> Column:
        if values.dtype != object:
            return cls(name, values, values != values, is_categorical)
        if set(map(type, values)) == {str}:
            return cls(name, values, np.zeros(len(values), bool), is_categorical)
        is_missing = np.array([_is_missing(each) for each in values], bool)
        if isinstance(first := values[is_missing.argmin()], time) or hasattr(
            first, "to_timestamp"
        ):
            values = np.array(list(map(_convert_time, values)), object)
        return cls(name, values, is_missing, is_categorical)

    def infer_kind(self) -> ColumnKind:
        """Return what the values are, whether or not they are declared a category."""
        if self.is_missing.all():
            return "empty"
        if self.values.dtype != object:
            return _KIND_OF_DTYPE.get(self.values.dtype.kind, "category")
        types = set(map(type, self.values[~self.is_missing]))
        for kind, accepted in _TYPES_OF_KIND.items():
            if all(issubclass(each, accepted) for each in types):
                return kind
        return "category"

    def to_numbers(self, kind: ColumnKind) -> HostArray:
        """Return floats, with NaN for missing values and with times in days."""
        out, values = np.full(len(self.values), np.nan), self.values[~self.is_missing]
        if kind == "date":
            values = values.astype("datetime64[us]") - np.datetime64(0, "us")
        if kind in ("date", "duration"):
            values = values.astype("timedelta64[us]") / np.timedelta64(1, "D")
        out[~self.is_missing] = values
        return out

    def to_labels(self) -> list[Any]:
        """Return Python objects, with None for missing values."""
        values = self.values
        if values.dtype.kind in "Mm":  # whose objects would depend on the unit
            values = values.astype(f"{values.dtype.kind}8[us]")
        labels = values.astype(object)
        labels[self.is_missing] = None
        return list(labels)


def is_data_frame(X: Any) -> bool:
    return nw.dependencies.is_into_dataframe(X)


def iter_columns(X: Any) -> Iterator[Column]:
    if not is_data_frame(X):
        for index, values in enumerate(X.T):
            yield Column.from_values(index, values)
        return
    for series in nw.from_native(X, eager_only=True).iter_columns():
        is_categorical = series.dtype in (nw.Categorical, nw.Enum)
        values = series.to_numpy()
        if is_categorical and values.dtype.kind == "f":
            # With a missing value, large integers have been rounded to floats.
            values = np.array(series.to_list(), object)
        yield Column.from_values(series.name, values, is_categorical)


@contextmanager
def explain_raw_columns(X: Any, names: Any = None) -> Iterator[None]:
    """Reword a validation error that is caused by text, times or missing values."""
    try:
        yield
    except (ValueError, TypeError) as error:
        is_array = isinstance(X, np.ndarray) and X.ndim == 2
        if sparse.issparse(X) or not (
            is_data_frame(X) or (is_array and isinstance(error, ValueError))
        ):
            raise
        for index, column in enumerate(iter_columns(X)):
            content = {"category": "text", "date": "times", "duration": "times"}.get(
                column.infer_kind(),
                "NaN or missing values" * bool(column.is_missing.any()),
            )
            if content:
                raise ValueError(
                    f"Column {column.name if names is None else names[index]!r} of X "
                    f'holds {content}. Fit with metric="learn", which takes raw '
                    f"columns, or convert it to finite numbers. The check said: {error}"
                ) from error
        raise


def _convert_time(value: Any) -> Any:
    """Convert a time of day to a duration, and a pandas period to its start."""
    if isinstance(value, time):
        return datetime.combine(date.min, value, None) - datetime.combine(
            date.min, time()
        )
    return value.to_timestamp() if hasattr(value, "to_timestamp") else value


def _is_missing(value: Any) -> bool:
    is_equal = value == value  # False for NaN and NaT, and NA for pandas' NA
    return value is None or not (is_equal is True or is_equal is np.True_)
