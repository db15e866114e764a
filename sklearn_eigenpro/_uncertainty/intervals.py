"""Prediction intervals: quantiles of held-out residuals, in units of a local scale.

The scale is a product of three factors, each fitted to what the earlier ones leave:
the model's own uncertainty with a constant noise, a function of the prediction for
each sign of the residual, and a smooth function of the features.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import linalg
from scipy.special import ndtr, ndtri, stdtrit

from .._arrays import FLOAT64, HostArray, Index, InputMatrix
from .._model import Model, Trend
from .._operator import get_row_bytes
from .._preprocessing import average_by_label
from ..backends import Backend
from ..kernels import Laplace, build_kernel_with_transform, get_known_transform
from .folded_ridge import FoldedRidge
from .posterior import Posterior
from .residuals import HeldOutResiduals, compute_design_effect, split_samples

_NOISE_RATIOS = 10.0 ** np.arange(-1.5, 3.1, 0.125)  # to the typical std
_NOISE_PRIOR_STD = 1.0  # of its logarithm, around the model's own noise level

_NORMAL_SCORES = np.linspace(-2.5, 2.5, 11)  # of the knots, among the predictions
_LANDMARK_COUNT, _FEATURE_COPIES = 300, 12
_MAX_LOG_SKEW, _MAX_LOG_FACTOR = 1.0, 2.5

_SAFETY_STANDARD_ERRORS = 0.25
_TAIL_DEGREES_OF_FREEDOM = 4
_ROUNDING_ERROR = 1e-13  # of a prediction, relative to the largest ones


class IntervalModel(NamedTuple):
    """A local noise scale and residual quantiles. The last axis is the output."""

    uses_posterior_std: bool
    """Otherwise the std is the one given only the nearest training sample."""
    noise_std: HostArray
    prediction_knots: HostArray
    log_scales: HostArray
    """At the knots, for negative and for positive residuals."""
    landmarks: Index
    """The rows of the model's X on which the function of the features is expanded."""
    landmark_coef: HostArray
    landmark_intercept: HostArray
    scores: HostArray
    """The normalized residuals, sorted."""
    effective_counts: HostArray
    """The number of independent residuals that they are worth."""

    @classmethod
    def fit(
        cls,
        held_out: HeldOutResiduals,
        X: InputMatrix,
        rows: Index,
        posterior: Posterior,
        uses_posterior_std: bool,
        host: Backend,
    ) -> IntervalModel:
        """``X[rows]`` holds the features of the held-out observations."""
        residuals, units, model = (
            held_out.residuals,
            held_out.observations.units,
            posterior.model,
        )
        noise_std = _fit_noise_std(held_out)
        scores = _divide_or_zero(residuals, np.hypot(held_out.stds, noise_std))
        # Among replicates, a held-out prediction would reveal its own residual.
        positions = held_out.observations.positions
        predictions = average_by_label(
            held_out.targets - residuals, positions, np.ones(len(positions))
        )[0][positions]
        knots = np.quantile(predictions, ndtr(_NORMAL_SCORES), axis=0)

        affordable = (model.max_memory or np.inf) / (
            _FEATURE_COPIES * 8 * len(scores) + 4 * get_row_bytes(model.X)
        )
        count = int(np.clip(affordable, 1, _LANDMARK_COUNT))
        landmarks = np.sort(np.random.default_rng(0).permutation(model.indices)[:count])
        features, projection = _compute_landmark_features(
            model, landmarks, X, rows, host
        )
        log_scales, coef, scores = _fit_local_scale(
            predictions, knots, features - features.mean(axis=0), scores, units
        )

        is_extreme = abs(scores) > np.quantile(abs(scores), 0.8, axis=0)
        counts = len(scores) / compute_design_effect(1.0 * is_extreme, units)
        scores = _sort_scores(scores, held_out.observations.weights)
        # Without a nonzero residual, the Gaussian process is all there is to go by.
        scores[:, ~residuals.any(axis=0)] = ndtri(
            np.linspace(0, 1, len(scores) + 2)[1:-1, None]
        )
        return cls(
            uses_posterior_std,
            noise_std,
            knots,
            log_scales,
            landmarks,
            projection @ coef,
            -features.mean(axis=0) @ coef,
            scores,
            counts,
        )

    def compute_offsets(
        self,
        X: InputMatrix,
        predictions: HostArray,
        posterior: Posterior,
        coverage: float,
        host: Backend,
    ) -> HostArray:
        """Return bounds less ``predictions``, of shape (n_samples, 2, n_outputs)."""
        compute = (
            posterior.compute_variances
            if self.uses_posterior_std
            else posterior.compute_nearest_variances
        )
        scales = np.hypot(
            posterior.data.signal_std * np.sqrt(compute(X, host)), self.noise_std
        )
        if self.landmark_coef.any():
            noise_model = _build_noise_model(posterior.model, self.landmarks, host)
            noise_model = replace(
                noise_model,
                coef=self.landmark_coef,
                trend=Trend(np.atleast_2d(self.landmark_intercept)),
            )
            logs = noise_model.evaluate(X, host, FLOAT64)
            scales *= np.exp(logs.clip(-_MAX_LOG_FACTOR, _MAX_LOG_FACTOR))
        offsets = np.empty((len(predictions), 2, predictions.shape[1]))
        for j, scores in enumerate(self.scores.T):
            tail, count = (1 - coverage) / 2, self.effective_counts[j]
            quantiles = (
                -_compute_upper_quantile(-scores[::-1], tail, count),
                _compute_upper_quantile(scores, tail, count),
            )
            for side, quantile in enumerate(quantiles):
                logs = np.interp(
                    predictions[:, j],
                    self.prediction_knots[:, j],
                    self.log_scales[int(quantile > 0), :, j],
                )
                offsets[:, side, j] = quantile * scales[:, j] * np.exp(logs)
        if (error := posterior.data.solver_error) is not None:
            # An interpolant can be more accurate in theory than it has been solved.
            widths = offsets[:, 1] - offsets[:, 0]
            extra = np.hypot(widths, 2 * ndtri((1 + coverage) / 2) * error) - widths
            offsets += extra[:, None] * [[-0.5], [0.5]]
        # If the trend fits exactly, held-out residuals lack the rounding of its terms.
        rounding = _ROUNDING_ERROR * abs(self.prediction_knots).max(axis=0)
        offsets += rounding * [[-1], [1]]
        return offsets


def _fit_noise_std(held_out: HeldOutResiduals) -> HostArray:
    """Fit the noise that is added to the stds, since alpha seldom matches it.

    The likelihood is Laplace's, which outliers sway less.
    """
    typical = np.median(held_out.stds, axis=0)
    weight = np.median(held_out.observations.weights)
    prior = np.median(held_out.noise_stds, axis=0) / weight**0.5
    unit = np.where(
        typical > 0,
        typical,
        np.where(prior > 0, prior, held_out.stds.max(axis=0) / 100),
    )
    unit[unit == 0] = abs(held_out.residuals).mean(axis=0)[unit == 0]
    stds, sizes = (
        _divide_or_zero(held_out.stds, unit),
        _divide_or_zero(abs(held_out.residuals), unit),
    )
    log_prior = np.log(_divide_or_zero(prior, unit).clip(_NOISE_RATIOS[0]))

    def compute_loss(ratio: float) -> HostArray:
        scales = np.hypot(stds, ratio)
        loss = len(sizes) * np.log((sizes / scales).mean(axis=0) + 1e-300) + np.log(
            scales
        ).sum(axis=0)
        return np.asarray(
            loss + ((np.log(ratio) - log_prior) / _NOISE_PRIOR_STD) ** 2 / 2
        )

    return np.asarray(
        unit * _NOISE_RATIOS[np.argmin(list(map(compute_loss, _NOISE_RATIOS)), axis=0)]
    )


def _fit_local_scale(
    predictions: HostArray,
    knots: HostArray,
    features: HostArray,
    scores: HostArray,
    units: Index,
) -> tuple[HostArray, HostArray, HostArray]:
    """Return log scales at the knots, feature coefficients and the new scores.

    The factor that is fitted first takes any effect that both could explain. So both
    orders are tried, and each output keeps the one with the better likelihood.
    """
    ridge = FoldedRidge(features, units)

    def fit_predictions(scores: HostArray) -> tuple[HostArray, HostArray]:
        columns = zip(predictions.T, knots.T, scores.T, strict=True)
        fits = [_fit_prediction_scale(*each, units) for each in columns]
        tables, logs = (np.stack(each, axis=-1) for each in zip(*fits, strict=True))
        return tables, logs

    def fit_features(scores: HostArray) -> tuple[HostArray, HostArray]:
        coef, logs = _fit_log_scale(ridge, scores, (0.3, 0.3))
        return coef, logs.clip(-_MAX_LOG_FACTOR, _MAX_LOG_FACTOR)

    results, losses = [], []
    for order in ((fit_predictions, fit_features), (fit_features, fit_predictions)):
        parameters, logs = {}, np.zeros(scores.shape)
        for fit in order:
            parameters[fit], change = fit(scores / np.exp(logs))
            logs += change
        rescaled = scores / np.exp(logs)
        results.append(
            (parameters[fit_predictions], parameters[fit_features], rescaled)
        )
        losses.append(np.log(abs(rescaled).mean(axis=0) + 1e-300) + logs.mean(axis=0))
    tables, coef, rescaled = (
        np.where(losses[0] <= losses[1], *each) for each in zip(*results, strict=True)
    )
    return tables, coef, rescaled


def _fit_prediction_scale(
    predictions: HostArray, knots: HostArray, scores: HostArray, units: Index
) -> tuple[HostArray, HostArray]:
    """Return the log scale at the knots for each sign, and for each score."""
    labels = np.unique(knots, return_inverse=True)[1]  # tied knots share a rank
    z = (np.bincount(labels, _NORMAL_SCORES) / np.bincount(labels))[labels]
    basis = np.column_stack(
        [z, *(0.3 * abs(z - each) for each in _NORMAL_SCORES[3:-3])]
    )
    features = np.column_stack(
        [np.interp(predictions, knots, each) for each in basis.T]
    )
    basis, features = basis - features.mean(axis=0), features - features.mean(axis=0)
    # The first pass spans many orders of magnitude, and the second is less noisy.
    coef, fitted = _fit_log_scale(
        FoldedRidge(features, units), scores[:, None], (0.02, 0.3)
    )
    common, logs = basis @ coef[:, 0], fitted[:, 0]
    scores = scores / np.exp(logs)

    # The two quantiles allow for a constant skew, and this for a varying one.
    is_positive, responses = scores > 0, np.zeros((len(scores), 1))
    for side in (is_positive, ~is_positive):
        if side.any():
            responses[side] = _compute_log_sizes(scores[side, None])
    signs = np.where(is_positive, 1, -1)[:, None]
    coef, fitted = FoldedRidge(signs * features, units).fit_responses(responses)
    skew, fitted = (
        each.clip(-_MAX_LOG_SKEW, _MAX_LOG_SKEW)
        for each in (basis @ coef[:, 0], fitted[:, 0])
    )
    return np.array([common - skew, common + skew]), logs + fitted


def _fit_log_scale(
    ridge: FoldedRidge, scores: HostArray, offsets: tuple[float, ...]
) -> tuple[HostArray, HostArray]:
    """Return coefficients and out-of-fold log scales, with one pass for each offset."""
    coef, fitted = (
        np.zeros((ridge.features.shape[1], scores.shape[1])),
        np.zeros(scores.shape),
    )
    for offset in offsets:
        step, change = ridge.fit_responses(
            _compute_log_sizes(scores / np.exp(fitted), offset)
        )
        coef, fitted = coef + step, fitted + change
    return coef, fitted


def _compute_log_sizes(scores: HostArray, offset: float = 0.3) -> HostArray:
    """Return log |scores|, centered, with an offset that bounds it below."""
    sizes = abs(scores)
    typical = np.median(sizes, axis=0) + 1e-3 * sizes.mean(axis=0) + 1e-300
    logs = np.log(sizes / typical + offset)
    return np.asarray(logs - logs.mean(axis=0))


def _build_noise_model(model: Model, landmarks: Index, host: Backend) -> Model:
    """Return an expansion on the landmarks, in the model's metric at a wide scale."""
    kernel, X, indices = model.kernel, model.X[landmarks], np.arange(len(landmarks))
    noise_model = Model(
        kernel,
        X,
        indices,
        np.eye(len(landmarks)),
        Trend(np.zeros((1, 1))),
        model.max_memory,
    )
    if (transform := get_known_transform(kernel)) is None:
        return noise_model
    distance = np.median(noise_model.load_operator(host).load_points().norms) ** 0.5
    return replace(
        noise_model,
        kernel=build_kernel_with_transform(Laplace, transform, 2 * distance or 1),
    )


def _compute_landmark_features(
    model: Model, landmarks: Index, X: InputMatrix, rows: Index, host: Backend
) -> tuple[HostArray, HostArray]:
    """Return Nyström features, and the map from their coefficients to dual ones."""
    noise_model = _build_noise_model(model, landmarks, host)
    values, vectors = linalg.eigh(noise_model.evaluate(noise_model.X, host, FLOAT64))
    is_kept = values > 1e-8 * values.max()
    projection = vectors[:, is_kept] / np.sqrt(values[is_kept])
    parts = [
        noise_model.evaluate(X[rows[chunk]], host, FLOAT64) @ projection
        for chunk in split_samples(X, len(rows), model.max_memory)
    ]
    return np.concatenate(parts), projection


def _sort_scores(scores: HostArray, weights: HostArray) -> HostArray:
    """Sort, and take the weighted quantile where it is farther from the median.

    Weights may be precisions, and new samples then resemble the unweighted ones, or
    they may be sampling weights. The intervals hold in both cases.
    """
    ordered = np.sort(scores, axis=0)
    if not np.ptp(weights):
        return ordered
    levels = (np.arange(len(scores)) + 0.5) / len(scores)
    # Only a difference beyond the weighted quantile's sampling error counts.
    errors = np.sqrt(levels * (1 - levels) * (weights @ weights)) / weights.sum()
    levels += np.sign(0.5 - levels) * np.minimum(errors, abs(0.5 - levels))
    weighted = np.quantile(
        scores, levels, axis=0, weights=weights, method="inverted_cdf"
    )
    return np.where(
        levels[:, None] < 0.5,
        np.minimum(ordered, weighted),
        np.maximum(ordered, weighted),
    )


def _compute_upper_quantile(
    scores: HostArray, tail: float, effective_count: float
) -> float:
    """Return the value that a new score exceeds with probability ``tail``.

    Beyond the largest score, the tail is extrapolated as that of Student's t.
    """
    n = len(scores)
    tail -= min(
        _SAFETY_STANDARD_ERRORS * (tail * (1 - 2 * tail) / effective_count) ** 0.5,
        tail / 2,
    )
    min_tail = min((0.5 + 0.5 * effective_count / n) / (effective_count + 1), 0.25)
    # A new score is one more to be ranked, as in conformal prediction.
    rank = (
        n * (max(tail, min_tail) * (effective_count + 1) - 0.5) / effective_count - 0.5
    )
    quantile = float(np.interp(rank, np.arange(n), scores[::-1]))
    if tail >= min_tail:
        return quantile
    ratio = stdtrit(_TAIL_DEGREES_OF_FREEDOM, tail) / stdtrit(
        _TAIL_DEGREES_OF_FREEDOM, min_tail
    )
    spread = max(quantile, abs(scores).mean()) or 1.0
    return float(quantile + (ratio - 1) * spread)


def _divide_or_zero(numerators: HostArray, denominators: HostArray) -> HostArray:
    """Divide, with 0 wherever the denominator is 0."""
    return np.asarray(numerators / np.where(denominators > 0, denominators, np.inf))
