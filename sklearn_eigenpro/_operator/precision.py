"""The precision levels at which an operator can be evaluated."""

from typing import NamedTuple

from .._arrays import FLOAT32, FLOAT64, DType


class Precision(NamedTuple):
    """A precision level. A higher one compares greater, and is slower."""

    bits: int
    dtype: DType
    """The dtype of its kernel blocks."""
    verification_ratio: float
    """The reduction of a tracked residual at which it must be verified in float64."""


# Levels below SINGLE are used only in sweeps, on backends that support them.
QUANTIZED_16 = Precision(16, FLOAT32, 1e-4)
FAST_FLOAT32 = Precision(22, FLOAT32, 1e-4)
SINGLE = Precision(24, FLOAT32, 1e-4)
DOUBLE = Precision(53, FLOAT64, 1e-10)
PRECISION_LEVELS = (QUANTIZED_16, FAST_FLOAT32, SINGLE, DOUBLE)
