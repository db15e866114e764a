"""Reduced-precision representations of float32 samples, for faster GPU kernels.

All of them use the hardware's approximate exp and square root.
"""

from typing import Any, ClassVar

import numpy as np

from ..._arrays import FLOAT32, Array, dot_rows
from .._formula import Points

# Coordinates are in units of the bandwidth. After scaling, float16 covers 1e-10 to 250.
_SCALE = 256
MAX_COORDINATE = 250

_ALIGNMENT = 8  # tensor cores read this many values at a time


class FastMathPoints(Points):
    """Unchanged float32 samples, evaluated with fast math."""

    n_parts: ClassVar[int] = 0
    """The number of float16 values that are stored per coordinate."""

    @classmethod
    def from_points(cls, points: Points, xp: Any) -> FastMathPoints:
        return cls(points.coordinates, points.norms)


class Float16Points(FastMathPoints):
    """Samples rounded to float16 for tensor cores, with the norms after rounding."""

    n_parts = 1

    @classmethod
    def from_points(cls, points: Points, xp: Any) -> FastMathPoints:
        high = _scale_and_pad(points, xp).astype(np.float16)
        rounded = high.astype(FLOAT32)
        return cls(high, dot_rows(rounded, rounded) / _SCALE**2)


class SplitFloat16Points(FastMathPoints):
    """Samples as high + low in float16, stored as [high, low, high, high].

    The first three parts of one sample times the last three of another give their inner
    product to about 22 bits. The small terms come first, because tensor cores truncate
    sums.
    """

    n_parts = 4

    @classmethod
    def from_points(cls, points: Points, xp: Any) -> FastMathPoints:
        scaled = _scale_and_pad(points, xp)
        high = scaled.astype(np.float16)
        scaled -= high
        stored = xp.empty((len(high), cls.n_parts, high.shape[1]), np.float16)
        stored[...] = high[:, None]
        stored[:, 1] = scaled
        return cls(stored.reshape(len(high), -1), points.norms)


def multiply_on_tensor_cores(
    X: Array, Z: Array, n_parts: int, out: Array, xp: Any
) -> None:
    """Write ``X @ Z.T`` in float32. ``matmul`` would round the result to float16."""
    cublas, runtime = xp.cuda.cublas, xp.cuda.runtime
    width = X.shape[1]
    offset = width // n_parts if n_parts > 1 else 0
    alpha, beta = np.array([_SCALE**-2], FLOAT32), np.zeros(1, FLOAT32)
    # cuBLAS is column-major, so it computes the transpose, Z Xᵀ.
    cublas.gemmEx(
        xp.cuda.device.get_cublas_handle(),
        *(cublas.CUBLAS_OP_T, cublas.CUBLAS_OP_N, len(Z), len(X), width - offset),
        alpha.ctypes.data,
        *(Z.data.ptr, runtime.CUDA_R_16F, width),
        *(X[:, offset:].data.ptr, runtime.CUDA_R_16F, width),
        beta.ctypes.data,
        *(out.data.ptr, runtime.CUDA_R_32F, len(Z)),
        *(cublas.CUBLAS_COMPUTE_32F, cublas.CUBLAS_GEMM_DEFAULT),
    )


def _scale_and_pad(points: Points, xp: Any) -> Array:
    """Return the coordinates times ``_SCALE``, zero-padded for tensor cores."""
    n_samples, n_features = points.coordinates.shape
    scaled = xp.zeros((n_samples, n_features + -n_features % _ALIGNMENT), FLOAT32)
    scaled[:, :n_features] = points.coordinates
    scaled *= _SCALE
    return scaled
