"""Tunes a scikit-learn kernel object by the marginal likelihood.

The signal variance is profiled out. Steps are Levenberg-Marquardt steps on the average
information matrix, which costs little beside the gradient and saves most iterations.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from .._arrays import FLOAT64, HostArray, Index, add_to_diagonal, dot_columns
from .._linalg import KrigingFactor
from ..backends import Backend
from .cross_validation import SelectionData, draw_subsamples

_MAX_FULL_SIZE, _SUBSAMPLE_COUNT, _SUBSAMPLE_FACTOR = 1500, 4, 2
_MAX_STEPS, _MAX_STEP_SIZE = 100, 1.0  # the size is a change of a logarithm
_MIN_INFORMATION = 1.0
_MIN_GAIN = 1e-3  # of the log likelihood, in each of two steps
_INITIAL_DAMPING, _MAX_DAMPING = 1.0, 1e12
_ALPHA_BOUNDS, _INITIAL_ALPHA = (1e-10, 1e4), 0.1  # relative to the kernel's diagonal


class _Block(NamedTuple):
    """Samples whose likelihood is exact. Different blocks count as independent."""

    X: HostArray
    targets: HostArray
    weights: HostArray
    basis: HostArray


class _Terms(NamedTuple):
    """A block's sums, for derivatives Kᵢ of A and coefficients a = A⁻¹y."""

    log_determinant: float
    quadratic_forms: HostArray
    """yᵀa for each output."""
    traces: HostArray
    """tr(A⁻¹Kᵢ)."""
    slopes: HostArray
    """aᵀKᵢa for each output."""
    curvatures: HostArray
    """aᵀKᵢA⁻¹Kⱼa for each output."""


def tune_composite_kernel(
    data: SelectionData,
    kernel: Any,
    alpha: float | None,
    rng: np.random.Generator,
    host: Backend,
) -> tuple[Any, float]:
    """Return the tuned kernel and alpha. None tunes alpha, unless it has a nugget."""
    subsamples = draw_subsamples(
        replace(data, groups=None),
        _SUBSAMPLE_COUNT,
        rng,
        _SUBSAMPLE_FACTOR,
        _MAX_FULL_SIZE,
    )
    blocks = [_read_block(data, each.indices) for each in subsamples]
    unit = float(abs(kernel.diag(blocks[0].X)).mean()) * data.median_weight
    if alpha is None and not isinstance(data.operator.ridge.nugget, float):
        alpha = _ALPHA_BOUNDS[0] * unit
    theta, bounds = kernel.theta, kernel.bounds.reshape(-1, 2)
    if alpha is None:
        theta = np.append(theta, np.log(_INITIAL_ALPHA * unit))
        bounds = np.vstack([bounds, np.log(np.multiply(_ALPHA_BOUNDS, unit))])

    def unpack_parameters(theta: HostArray) -> tuple[Any, float]:
        return kernel.clone_with_theta(theta[: kernel.n_dims]), float(
            np.exp(theta[-1])
        ) if alpha is None else alpha

    def compute_objective(theta: HostArray) -> tuple[float, HostArray, HostArray]:
        """Return the negative log likelihood, its gradient and the information."""
        compute = partial(
            _compute_terms, *unpack_parameters(theta), alpha is None, host
        )
        totals: Any = map(sum, zip(*host.map(compute, blocks), strict=True))
        terms = _Terms(*totals)
        count, forms = (
            sum(len(each.X) - each.basis.shape[1] for each in blocks),
            terms.quadratic_forms.clip(1e-300),
        )
        slopes = terms.slopes / forms[:, None]
        return (
            (count * np.log(forms).sum() + len(forms) * terms.log_determinant) / 2,
            (len(forms) * terms.traces - count * slopes.sum(axis=0)) / 2,
            count
            / 2
            * (
                (terms.curvatures / forms[:, None, None]).sum(axis=0)
                - slopes.T @ slopes
            ),
        )

    if len(theta) and data.targets.any():
        free = [each for each in kernel.hyperparameters if not each.fixed]
        is_length = np.repeat(
            [each.name.endswith("length_scale") for each in free],
            [each.n_elements for each in free],
        )
        theta = _minimize_within_bounds(
            compute_objective, theta.clip(*bounds.T), bounds, np.flatnonzero(is_length)
        )
    return unpack_parameters(theta)


def _read_block(data: SelectionData, indices: Index) -> _Block:
    to_host, X = (
        data.operator.backend.to_host,
        data.kernel_operator.read_samples(indices),
    )
    return _Block(
        (X.toarray() if sparse.issparse(X) else to_host(X)).astype(FLOAT64),
        data.targets[indices],
        to_host(data.operator.ridge.weights)[indices],
        np.empty((len(indices), 0)) if data.basis is None else data.basis[indices],
    )


def _compute_terms(
    kernel: Any, alpha: float, tunes_alpha: bool, host: Backend, block: _Block
) -> _Terms:
    (matrix, derivatives), ridge = (
        kernel(block.X, eval_gradient=True),
        alpha / block.weights,
    )
    add_to_diagonal(matrix, ridge)
    factor = KrigingFactor.from_matrix(
        host, matrix.copy, matrix.diagonal(), ridge, block.basis
    )
    inverse, coef = factor.compute_inverse(host), factor.solve(host, block.targets)
    traces = inverse.ravel() @ derivatives.reshape(inverse.size, -1)
    products = np.tensordot(coef, derivatives, (0, 0))  # (n_outputs, n, n_parameters)
    if tunes_alpha:
        traces = np.append(traces, inverse.diagonal() @ ridge)
        products = np.dstack([products, ridge * coef.T])
    slopes = (coef.T[:, None] @ products)[:, 0]
    return _Terms(
        factor.log_determinant,
        dot_columns(block.targets, coef),
        traces,
        slopes,
        products.mT @ inverse @ products,
    )


def _minimize_within_bounds(
    compute_objective: Callable[[HostArray], tuple[float, HostArray, HostArray]],
    theta: HostArray,
    bounds: HostArray,
    lengths: Index,
) -> HostArray:
    """``theta[lengths]`` are the logarithms of length scales."""
    (loss, gradient, hessian), damping, gains = (
        compute_objective(theta),
        _INITIAL_DAMPING,
        [np.inf],
    )
    # Far below the samples' spacing, as in the wrong unit, the likelihood is flat.
    trial, is_flat = theta, (hessian[lengths, lengths] < _MIN_INFORMATION).all()
    while is_flat and (trial < bounds[:, 1])[lengths].any():
        trial = np.minimum(
            trial + np.log(10) * np.isin(np.arange(len(theta)), lengths), bounds[:, 1]
        )
        if (result := compute_objective(trial))[0] < loss:
            theta, (loss, gradient, hessian) = trial, result
    for _ in range(_MAX_STEPS):
        is_free = (theta - 1e-9 * np.sign(gradient)).clip(*bounds.T) != theta
        if max(gains[-2:]) < _MIN_GAIN or damping > _MAX_DAMPING or not is_free.any():
            break
        step, damping = np.zeros(len(theta)), damping / 2
        for _ in range(100):
            damping *= 2
            step[is_free] = -np.linalg.solve(
                hessian[np.ix_(is_free, is_free)] + damping * np.eye(is_free.sum()),
                gradient[is_free],
            )
            if abs(step).max() <= _MAX_STEP_SIZE:
                break
        trial = (theta + step).clip(*bounds.T)
        if (result := compute_objective(trial))[0] < loss:
            gains.append(loss - result[0])
            theta, (loss, gradient, hessian), damping = trial, result, damping / 4
        else:
            damping *= 8
    return theta
