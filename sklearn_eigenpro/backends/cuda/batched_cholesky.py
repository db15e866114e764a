"""Inverse Cholesky factors of a stack of matrices, mostly by batched products."""

import importlib
from typing import Any

from ..._arrays import Array

_MIN_RECURSION_SIZE = 129
_RESIDUAL_TOLERANCE = 0.25


def compute_inverse_factors(stack: Array, xp: Any) -> Array:
    """Overwrite each A by W with WAWᵀ = I, and return a success flag per matrix.

    Reads only the lower triangles, and never synchronizes with the device.
    """
    if stack.shape[1] < _MIN_RECURSION_SIZE:
        return _invert_base_case(stack, xp)
    half = stack.shape[1] // 2
    leading, trailing = stack[:, :half, :half], stack[:, half:, half:]
    succeeded = compute_inverse_factors(leading, xp)
    off_diagonal = stack[:, half:, :half] @ leading.swapaxes(1, 2)
    trailing -= off_diagonal @ off_diagonal.swapaxes(1, 2)
    succeeded = succeeded * compute_inverse_factors(trailing, xp)
    off_diagonal = off_diagonal @ leading
    stack[:, half:, :half] = -(trailing @ off_diagonal)
    stack[:, :half, half:] = 0
    return succeeded


def _invert_base_case(stack: Array, xp: Any) -> Array:
    matrices = xp.tril(stack)
    matrices += xp.tril(stack, -1).swapaxes(1, 2)
    with importlib.import_module("cupyx").errstate(linalg="ignore"):
        stack[...] = xp.linalg.inv(xp.linalg.cholesky(matrices))
    # A failed factorization has undefined output, so check the residual.
    residuals = stack @ matrices @ stack.swapaxes(1, 2)
    residuals -= xp.eye(stack.shape[1], dtype=stack.dtype)
    return (abs(residuals) < _RESIDUAL_TOLERANCE).all(axis=(1, 2))
