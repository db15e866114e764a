"""Draws from a kernel's Gaussian process, as sums of random Fourier features.

The built-in Euclidean kernels are mixtures of Gaussians, ∫ exp(-s r²) μ(s) ds, for the
splines up to a polynomial. A conditional draw varies on the scale of the samples'
spacing, where μ may have little mass. So s is drawn by importance sampling.
"""

from math import gamma, pi
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from .. import kernels
from .._arrays import HostArray
from .._operator import MatrixFreeOperator
from ..backends import Points

_FEATURE_COUNT = 4000
_GRID_SIZE, _SPACING_SAMPLE_SIZE = 2000, 100
_MIN_SCALE, _MAX_SCALE = 1e-3, 1e4  # of s, times the squared extent and spacing
_PROPOSAL_WIDTH = 2  # of the Gaussian kernel's frequencies, in up to three dimensions


def _describe_matern(nu: float) -> tuple[float, float, float, float]:
    return (nu / 2) ** nu / gamma(nu), -nu, nu / 2, 0


# (c, a, b, d), with s μ(s) = c sᵃ exp(-b/s - d s).
_MIXTURES: dict[type, tuple[float, float, float, float]] = {
    kernels.Laplace: _describe_matern(0.5),
    kernels.Matern32: _describe_matern(1.5),
    kernels.Matern52: _describe_matern(2.5),
    kernels.Cauchy: (1, 1, 0, 1),
    kernels.InverseMultiquadric: (pi**-0.5, 0.5, 0, 1),
    kernels.LinearSpline: (-1 / gamma(-0.5), -0.5, 0, 0),
    kernels.ThinPlateSpline: (0.5, -1, 0, 0),
    kernels.Cubic: (1 / gamma(-1.5), -1.5, 0, 0),
    kernels.Quintic: (-1 / gamma(-2.5), -2.5, 0, 0),
    kernels.Multiquadric: (-1 / gamma(-0.5), -0.5, 0, 1),
}


def has_random_features(kernel: kernels.Kernel) -> bool:
    return type(kernel) in (*_MIXTURES, kernels.Gaussian, kernels.Laplacian)


class RandomFunctions(NamedTuple):
    """cos(x @ frequencies + phases) @ coef, with one function per column."""

    frequencies: HostArray
    phases: HostArray
    coef: HostArray

    @classmethod
    def from_operator(
        cls, operator: MatrixFreeOperator, count: int, rng: np.random.Generator
    ) -> RandomFunctions:
        """Draw ``count`` functions from the prior of the operator's kernel."""
        shape, family = (operator.feature_count, _FEATURE_COUNT), type(operator.kernel)
        frequencies, variances = rng.standard_normal(shape), np.ones(_FEATURE_COUNT)
        if family is kernels.Laplacian:
            frequencies, variances = (
                rng.standard_cauchy(shape),
                variances / _FEATURE_COUNT,
            )
        elif family is kernels.Gaussian:
            width = _PROPOSAL_WIDTH ** min(3 / shape[0], 1)
            variances = np.exp((1 - width**2) / 2 * (frequencies**2).sum(axis=0))
            frequencies, variances = width * frequencies, variances / variances.sum()
        else:
            scales, variances = _draw_scales(
                _MIXTURES[family], *_measure_samples(operator)
            )
            frequencies *= np.sqrt(2 * scales)
        coef = np.sqrt(2 * variances)[:, None] * rng.standard_normal(
            (_FEATURE_COUNT, count)
        )
        return cls(frequencies, rng.uniform(0, 2 * pi, _FEATURE_COUNT), coef)

    def evaluate(self, X: Points, operator: MatrixFreeOperator) -> HostArray:
        def evaluate_chunk(chunk: slice) -> HostArray:
            angles = X.coordinates[chunk] @ self.frequencies
            angles += self.phases
            return np.asarray(np.cos(angles, out=angles) @ self.coef)

        return np.concatenate(
            list(
                operator.backend.map(
                    evaluate_chunk,
                    operator.budget.split_rows(len(X), 4 * _FEATURE_COUNT),
                )
            )
        )


def _measure_samples(operator: MatrixFreeOperator) -> tuple[float, float, float]:
    """Return the squares of the extent, and of a typical and a small spacing."""
    points = operator.load_points()
    if operator.is_sparse or len(points) < 2:
        return 1.0, 1.0, 1.0
    subsample = points.coordinates[:: len(points) // _SPACING_SAMPLE_SIZE + 1]
    rows = (
        cdist(each[None], points.coordinates, "sqeuclidean")[0] for each in subsample
    )
    spacings = [each[each > 0].min(initial=1e100) for each in rows]
    typical, small = np.quantile(spacings, [0.5, 0.1])
    return 4 * points.norms.max() or 1.0, typical, small


def _draw_scales(
    mixture: tuple[float, float, float, float],
    extent: float,
    spacing: float,
    min_spacing: float,
) -> tuple[HostArray, HostArray]:
    """Return stratified values of s, and the variance that each stands for."""
    c, a, b, d = mixture
    logs, step = np.linspace(
        np.log(_MIN_SCALE / max(extent, b + d)),
        np.log(_MAX_SCALE / min(min_spacing, 1 / (b + d or 1e-300))),
        _GRID_SIZE,
        retstep=True,
    )
    s = np.exp(logs)
    masses = step * c * np.exp(a * logs - b / s - d * s)
    # The features cover the scales of gaps, those below the spacing, and all others.
    is_gap = (s * extent > 1) & (s * spacing < 1)
    unexplained = masses * np.minimum(4 * s * spacing, 1) ** 4
    is_relevant = (
        (masses > 1e-6 * masses.max())
        | (unexplained > 1e-6 * unexplained.max())
        | (b + d == 0)
    )
    parts = is_gap & is_relevant, unexplained, is_relevant
    proposal = np.mean([each / each.sum() for each in parts if each.any()], axis=0)
    chosen = np.searchsorted(
        np.cumsum(proposal), (np.arange(_FEATURE_COUNT) + 0.5) / _FEATURE_COUNT
    )
    return s[chosen], masses[chosen] / proposal[chosen] / _FEATURE_COUNT
