"""Cholesky factors of matrices that may be numerically singular."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._arrays import Array, DType, add_to_diagonal, dot_columns
from ..backends import Backend

_MAX_JITTER = 1e-2


# On LinAlgError, a ValueError, the driver tries a higher precision or another solver.
class NotPositiveDefiniteError(np.linalg.LinAlgError):
    def __init__(self, *_: object) -> None:
        super().__init__(
            "The kernel is not positive definite on X, which the iterative solvers "
            'require. Use a positive definite kernel such as kernel="laplace", or '
            'solver="direct" without early_stopping or n_centers.'
        )


@dataclass(frozen=True)
class CholeskyFactor:
    """L, with LLᵀ = matrix + diag(jitter)."""

    backend: Backend
    lower: Array
    jitter: Array | float = 0.0

    @classmethod
    def from_matrix(
        cls,
        backend: Backend,
        build_matrix: Callable[[], Array],
        diagonal: Array,
        max_jitter: float = _MAX_JITTER,
    ) -> CholeskyFactor:
        """Factor ``build_matrix()`` plus a minimal jitter, relative to ``diagonal``."""
        matrix = build_matrix()
        for fraction in _iter_jitter_fractions(matrix.dtype, max_jitter):
            jitter = (fraction * diagonal).astype(matrix.dtype)
            with suppress(np.linalg.LinAlgError):
                return cls(
                    backend, backend.cholesky(_add_jitter(matrix, jitter)), jitter
                )
            matrix = build_matrix()
        raise NotPositiveDefiniteError

    def solve(self, rhs: Array) -> Array:
        """Return (LLᵀ)⁻¹ rhs."""
        return self.solve_lower_transposed(self.solve_lower(rhs))

    def compute_inverse_diagonal(self, count: int) -> Array:
        """Return the last ``count`` diagonal entries of (LLᵀ)⁻¹."""
        trailing_block = self.backend.xp.ascontiguousarray(self.lower[-count:, -count:])
        inverse = self.backend.invert_triangular(trailing_block)
        return dot_columns(inverse, inverse)

    def solve_lower(self, rhs: Array) -> Array:
        """Return L⁻¹ rhs."""
        return self.backend.solve_triangular(self.lower, rhs)

    def solve_lower_transposed(self, rhs: Array) -> Array:
        """Return L⁻ᵀ rhs."""
        return self.backend.solve_triangular(self.lower, rhs, transpose=True)


class FactoredMatrix(NamedTuple):
    """Solves with matrix + diag(jitter)."""

    solve: Callable[[Array], Array]
    jitter: Array
    was_retried: bool
    """Whether the factorization failed with the smallest jitter."""


def invert_stack(
    backend: Backend,
    build_matrix: Callable[[int], Array],
    diagonals: Sequence[Array],
    downdates: Sequence[Array],
) -> list[FactoredMatrix]:
    """Factor each ``build_matrix(i) - D Dᵀ``, for D = ``downdates[i]``.

    Only the factorizations that fail are retried with more jitter.
    """
    dtype, inverses = downdates[0].dtype, dict[int, FactoredMatrix]()
    for attempt, fraction in enumerate(_iter_jitter_fractions(dtype, _MAX_JITTER)):
        jitters = {
            i: (fraction * diagonal).astype(dtype)
            for i, diagonal in enumerate(diagonals)
            if i not in inverses
        }
        matrices = (
            _add_jitter(build_matrix(i), jitter) for i, jitter in jitters.items()
        )
        solves = backend.factor_stack(matrices, [downdates[i] for i in jitters])
        for i, solve in zip(jitters, solves, strict=True):
            if solve:
                inverses[i] = FactoredMatrix(solve, jitters[i], attempt > 0)
        if len(inverses) == len(downdates):
            return [inverses[i] for i in sorted(inverses)]
    raise NotPositiveDefiniteError


def _iter_jitter_fractions(dtype: DType, max_jitter: float) -> Iterator[float]:
    # Pivots below rounding can come out positive, so there is always some jitter.
    fraction = 8 * float(np.finfo(dtype).eps)
    while fraction < max_jitter:
        yield fraction
        fraction *= 16


def _add_jitter(matrix: Array, jitter: Array) -> Array:
    add_to_diagonal(matrix, jitter)
    return matrix
