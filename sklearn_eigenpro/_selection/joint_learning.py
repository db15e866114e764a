"""``metric="learn"`` for noisy data: the transform, alpha and the trend together.

The parameters have normal priors. The objective is a weighted mean of the negative log
marginal likelihood and the leave-one-out loss. The first is the less variable with few
samples, and the second tolerates a misspecified model.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import block_diag
from scipy.special import expit

from .._arrays import FLOAT32, Array, HostArray, Index
from .._linalg import CholeskyFactor
from .._transforms import PiecewiseLinearTransform
from ..backends import Backend
from ..kernels import DistanceKernel
from .additive_basis import compute_piece_heights
from .additive_trend import TrendEstimator, TrendSamples
from .cross_validation import compute_standard_error
from .expansion import ExpandedFeatures, expand_with_effects
from .metric_learning import MAX_OUTPUTS, reduce_outputs
from .metric_optimizer import (
    LearningSet,
    MetricOptimizer,
    MetricState,
    Parameters,
    Schedule,
)
from .warps import PIECE_COUNT, WarpBasis

# For the scales alone, for all parameters, and for all of them on many samples.
_STEP_COUNTS = 24, 64, 120
STEP_COUNT = sum(_STEP_COUNTS[:2])
_LARGE_SIZE = 7000  # from which the kernel needs neither the likelihood nor the effects
_SMALL_SIZE = 800  # below which the priors are tighter

# By how much the kernel must beat the trend alone, on few samples and on many.
_MIN_STANDARD_ERRORS = 2, 0.5
MIN_ALPHA = 1e-3  # below which float32 is too inaccurate

_MIN_BATCH_SIZE, _MAX_BATCH_SIZE, _BATCH_FRACTION = 280, 400, 0.3
_LEARNING_RATE_SCALE, _MIXING_RATE_SCALE = 1.4, 2
_LOGISTIC_REFIT_STEPS = 24, 44, 80
_STARTS = (1, 1.0), (3, 0.1), (8, 0.1)  # the factor of the scales, and alpha
_MAX_START_LOSS_RATIO = 0.8
_DRAWN_COLUMN_COUNT = 16
_PRIOR_STDS = {
    "overall": 2,
    "alpha": 3,
    "columns": 0.5,
    "scales": 0.5,
    "slopes": 0.7,
    "mixing": 0.2,
}


class JointFit(NamedTuple):
    transform: PiecewiseLinearTransform
    alpha: float
    """For a measurement of weight 1."""
    errors: HostArray
    """The mean squared leave-one-out error of each output, or of the probability."""


def learn_jointly(
    samples: TrendSamples,
    kernel: DistanceKernel,
    backend: Backend,
    host: Backend,
    alpha_range: tuple[float, float],
    seed: int,
    progress_callback: Callable[[], None],
) -> JointFit:
    trend = TrendEstimator(samples, host)
    size = len(samples.X) * max(samples.output_rank / 3, 1)
    likelihood_weight = float(np.interp(size, [_LARGE_SIZE / 2, _LARGE_SIZE], [0.5, 0]))
    features = expand_with_effects(trend, has_effects=size < _LARGE_SIZE)
    X = features.expansion(samples.X, np)
    basis = WarpBasis(X, np.array([X.min(axis=0), X.max(axis=0)]))
    heights = np.array(list(map(compute_piece_heights, X.T, basis.knots, strict=True)))
    mixed_count = len(heights) - features.indicator_count
    heights[mixed_count:] /= (
        heights[mixed_count:].sum(axis=1, keepdims=True).clip(1e-300)
    )
    scales = features.scales ** (2 if kernel.pairing == "cityblock" else 1)
    optimizer = _JointOptimizer(
        LearningSet(basis, trend.targets, trend.weights),
        kernel.formula,
        backend,
        FLOAT32,
        (max(alpha_range[0], MIN_ALPHA), alpha_range[1]),
        progress_callback,
        trend=trend,
        features=features,
        likelihood_weight=likelihood_weight,
    )
    batch_size = min(
        max(int(_BATCH_FRACTION * len(X)), _MIN_BATCH_SIZE), _MAX_BATCH_SIZE
    )

    def train_stage(
        state: MetricState, shapes: dict[str, Any], step_count: int
    ) -> MetricState:
        parameters = {name: np.zeros(shape) for name, shape in shapes.items()}
        state = optimizer.optimize_state(
            state._replace(parameters=parameters | state.parameters),
            np.arange(len(X)),
            Schedule(step_count, batch_size, _LEARNING_RATE_SCALE, _MIXING_RATE_SCALE),
            seed + step_count,
        )
        optimizer.refit_trend(state, needs_loo=True)
        return state

    count, additive_losses = len(heights), trend.compute_loo_losses()
    state = train_stage(
        optimizer.choose_start(heights * scales[:, None], batch_size),
        {"overall": (), "alpha": (), "columns": (count, 1)},
        _STEP_COUNTS[0],
    )
    # Warps and mixing have enough parameters to find structure in pure noise.
    gains = additive_losses - trend.compute_loo_losses()
    mixing = None
    threshold = _MIN_STANDARD_ERRORS[len(X) > _SMALL_SIZE]
    if gains.sum() > threshold * compute_standard_error(gains, None):
        shapes = {
            "scales": (count, 1),
            "slopes": (count, PIECE_COUNT),
            "mixing": (mixed_count, mixed_count),
        }
        state = train_stage(state, shapes, _STEP_COUNTS[1 + (len(X) >= _LARGE_SIZE)])
        mixing = block_diag(state.mixing, np.eye(features.indicator_count))
    transform = PiecewiseLinearTransform.from_slopes(
        basis.knots, state.heights / np.diff(basis.knots), mixing
    )
    residuals = trend.loo_residuals
    if samples.is_logistic:
        residuals = samples.targets - expit(trend.loo_logits)
    return JointFit(
        transform._replace(expansion=features.expansion),
        optimizer.clip_alpha(state.parameters),
        np.average(residuals**2, axis=0, weights=samples.weights),
    )


@dataclass(kw_only=True)
class _JointOptimizer(MetricOptimizer):
    """Its loss is an array: the leave-one-out loss and yᵀA⁻¹y, per scored sample."""

    trend: TrendEstimator
    features: ExpandedFeatures
    likelihood_weight: float

    def refit_trend(self, state: MetricState, needs_loo: bool = False) -> None:
        Z = self.transform_samples(state, np.arange(len(self.trend.targets)))[1]
        self.trend.refit_under_kernel(
            Z, self.formula, self.clip_alpha(state.parameters), needs_loo
        )

    def choose_start(self, heights: HostArray, batch_size: int) -> MetricState:
        """Return a state with short length scales, if they are clearly better.

        From long ones, a rapidly varying function looks like noise.
        """
        rng, n = np.random.default_rng(0), len(self.trend.targets)
        states = [
            MetricState(
                heights,
                {"overall": np.log(np.array(factor)), "alpha": np.log(np.array(alpha))},
            )
            for factor, alpha in _STARTS
        ]
        self._start_step(0, states[0], rng)
        steps = self._draw_batches(states[0], np.arange(n), batch_size // 2, rng)
        batches = steps[0] + steps[1] if n > batch_size else steps[0]
        scored_count = batch_size // 2 if n > batch_size else n

        def compute_loss(state: MetricState) -> float:
            results = self.backend.map(
                partial(self.compute_gradients, state, scored_count), batches
            )
            return float(sum(losses[0] for losses, _ in results))

        losses = list(map(compute_loss, states))
        losses[0] *= _MAX_START_LOSS_RATIO
        return states[int(np.argmin(losses))]

    def _start_step(
        self, step: int, state: MetricState, rng: np.random.Generator
    ) -> None:
        trend = self.trend
        if step in _LOGISTIC_REFIT_STEPS and trend.samples.is_logistic:
            self.refit_trend(state)
        elif step:
            return
        # The residuals of the trend's posterior mean are too small, unlike its draws'.
        count = max(_DRAWN_COLUMN_COUNT // trend.targets.shape[1], 1)
        targets = reduce_outputs(trend.draw_residuals(count, rng) / count**0.5)
        self.samples = self.samples._replace(targets=targets, weights=trend.weights)

    def _differentiate_system(
        self, W: Array, a: Array, state: MetricState, scored_count: int, indices: Index
    ) -> tuple[Any, Array]:
        # The likelihood of the scored samples, given the others.
        xp, scored = self.backend.xp, slice(scored_count)
        if scored_count == len(indices):
            conditional, own_coef = W.copy(), a
            quadratic_form = (a * xp.asarray(self.samples.targets[indices])).sum()
        else:
            factor = CholeskyFactor.from_matrix(
                self.backend, W[scored, scored].copy, W.diagonal()[scored]
            )
            root, whitened = (
                factor.solve_lower(W[scored]),
                factor.solve_lower(a[scored]),
            )
            conditional, own_coef = root.T @ root, root.T @ whitened
            quadratic_form = (whitened * whitened).sum()
        loo_loss, H = super()._differentiate_system(W, a, state, scored_count, indices)
        losses = np.array([loo_loss, float(quadratic_form)]) / scored_count

        samples = self.trend.samples
        rank = min(samples.output_rank, MAX_OUTPUTS)
        # The amplitude is this batch's optimum. One that lagged would hold alpha back.
        typical_loss = float(self._typical_loss or losses[0])
        loo_factor, precision = (
            rank / max(typical_loss, 1e-12),
            rank / max(float(losses[1]), 1e-12),
        )
        if samples.is_logistic:  # the pseudo-observations have a known noise level
            loo_factor, precision = 1, self.clip_alpha(state.parameters)
        left = xp.concatenate([own_coef.T, (a - own_coef).T]).T
        conditional *= rank
        conditional -= precision * left @ xp.concatenate([a.T, own_coef.T])
        weight = self.likelihood_weight
        H *= (1 - weight) * loo_factor
        H += weight * conditional
        H *= len(samples.X) / scored_count / 2
        return losses, H

    def _combine_gradients(
        self, results: list[tuple[Any, Parameters]], state: MetricState
    ) -> Parameters:
        losses = np.mean([each for each, _ in results], axis=0)
        self._update_typical_loss(losses[0])
        gradients: dict[str, Any] = {
            name: sum(each[name] for _, each in results) / len(results)
            for name in results[0][1]
        }
        if self.trend.samples.is_logistic:  # where 1 / alpha is also the amplitude
            alpha = self.clip_alpha(state.parameters)
            gradients["alpha"] += (
                self.likelihood_weight
                * len(self.trend.targets)
                * (alpha * losses[1] - 1)
                / 2
            )

        # Equal gradients keep tied parameters equal.
        sources, scales = self.features.sources, gradients["scales"][:, 0]
        is_indicator = (
            np.arange(len(sources)) >= len(sources) - self.features.indicator_count
        )
        ties = np.where(is_indicator, len(sources) + sources, np.arange(len(sources)))
        gradients["columns"] = np.bincount(sources, scales)[sources, None]
        gradients["scales"] = np.bincount(ties, scales)[ties, None]
        if "slopes" in gradients:
            gradients["slopes"][is_indicator] = 0
        # Maximizing over many parameters overfits few samples, unless the prior is
        # tighter.
        tightening = max(_SMALL_SIZE / len(self.trend.targets), 1)
        return {
            name: gradients[name]
            + value
            / _PRIOR_STDS[name] ** 2
            * (1 if name in ("overall", "alpha") else tightening)
            for name, value in state.parameters.items()
        }
