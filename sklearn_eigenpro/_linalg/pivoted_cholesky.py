"""Blocked, randomly pivoted Cholesky factorization, which selects a subsample."""

import numpy as np
from scipy.linalg import lapack

from .._arrays import FLOAT64, Array, HostArray, Index
from .._operator import Operator
from .cholesky import NotPositiveDefiniteError

CANDIDATES_PER_PIVOT = 3


def factor_pivoted_cholesky(
    operator: Operator, max_rank: int, rng: np.random.Generator
) -> tuple[Index, Array]:
    """Return at most ``max_rank`` pivots S, and L with A[S, S] = LLᵀ.

    Pivots are drawn in proportion to the Schur complement's diagonal. S ends at the
    numerical rank, so that L needs no jitter.
    """
    backend, xp = operator.backend, operator.backend.xp
    candidate_count = min(len(operator), CANDIDATES_PER_PIVOT * max_rank)
    candidates = np.sort(rng.choice(len(operator), candidate_count, replace=False))
    diagonal = backend.to_host(operator.diagonal)[candidates]
    # Relative to the diagonal. A smaller pivot is mostly rounding error.
    min_pivot = 1000 * float(np.finfo(operator.dtype).eps)
    factor = xp.zeros((candidate_count, max_rank), operator.dtype)
    relative_residuals = np.ones(candidate_count)  # Schur diagonal over A's
    pivots = np.empty(0, np.intp)

    while len(pivots) < max_rank and (relative_residuals > min_pivot).any():
        rank = len(pivots)
        step_size = min(max_rank - rank, int(np.clip(max_rank // 8, 32, 512)))
        drawn = _draw_weighted(
            relative_residuals * (relative_residuals > min_pivot),
            step_size + step_size // 2,
            rng,
        )
        previous_columns = factor[backend.to_device(drawn)][:, :rank]
        schur = (
            operator.compute_principal_block(candidates[drawn], mirror=True)
            - previous_columns @ previous_columns.T
        )
        accepted, diagonal_block = _select_pivots(
            backend.to_host(schur), diagonal[drawn], min_pivot, step_size
        )
        if not len(accepted):
            relative_residuals[drawn] = 0
            continue

        new_pivots = drawn[accepted]
        squared_norms = _append_columns(
            operator,
            factor[:, : rank + len(new_pivots)],
            candidates,
            new_pivots,
            backend.to_device(diagonal_block.astype(operator.dtype)),
        )
        pivots = np.concatenate([pivots, new_pivots])
        relative_residuals -= backend.to_host(squared_norms) / diagonal
        relative_residuals[pivots] = 0
        if operator.dtype == FLOAT64 and relative_residuals.min() < -0.01:
            raise NotPositiveDefiniteError

    lower = factor[backend.to_device(pivots)][:, : len(pivots)]
    return candidates[pivots], xp.ascontiguousarray(lower)


def _draw_weighted(weights: HostArray, count: int, rng: np.random.Generator) -> Index:
    """Draw without replacement, in proportion to the weights."""
    nonzero = np.flatnonzero(weights)
    arrival_times = rng.exponential(size=len(nonzero)) / weights[nonzero]
    return nonzero[np.argsort(arrival_times)[:count]]


def _select_pivots(
    schur: HostArray, diagonal: HostArray, min_pivot: float, max_rank: int
) -> tuple[Index, HostArray]:
    """Factor ``schur`` with greedy pivoting, and return the pivots and factor."""
    sqrt_diagonal = np.sqrt(diagonal)
    scaled = schur / sqrt_diagonal / sqrt_diagonal[:, None]
    factor, order, rank, _ = lapack.dpstrf(scaled, tol=min_pivot, lower=True)
    # LAPACK takes a first pivot even if it is below tol.
    rank = min(rank, max_rank) if scaled.diagonal().max() > min_pivot else 0
    accepted = order[:rank].astype(np.intp) - 1
    diagonal_block = sqrt_diagonal[accepted, None] * np.tril(factor[:rank, :rank])
    return accepted, np.ascontiguousarray(diagonal_block)


def _append_columns(
    operator: Operator,
    factor: Array,
    candidates: Index,
    new_pivots: Index,
    diagonal_block: Array,
) -> Array:
    """Compute the factor's last columns, and return their squared row norms."""
    backend = operator.backend
    rank = factor.shape[1] - len(new_pivots)
    previous_columns = factor[backend.to_device(new_pivots)][:, :rank]

    def solve_chunk(chunk: slice) -> Array:
        block = operator.compute_block(candidates[chunk], candidates[new_pivots])
        block -= factor[chunk, :rank] @ previous_columns.T
        factor[chunk, rank:] = columns = backend.solve_triangular(
            diagonal_block, block.T
        ).T
        return (columns * columns).sum(axis=1)

    chunks = operator.budget.split_rows(len(candidates), factor.shape[1])
    return backend.xp.concatenate(list(backend.map(solve_chunk, chunks)))
