"""Class probabilities: p ∝ exp(g(score)), for an increasing link g.

A least-squares score s estimates 2p - 1. So g is piecewise linear in a softened
log((s + 1) / 2), and a slope of 1 takes the scores at face value.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_softmax, softmax

from .._arrays import HostArray, Index
from .._preprocessing import Task
from .residuals import compute_design_effect, expand_class_indicators, sum_class_weights

_KNOT_LEVELS = np.array([0.1, 0.3, 0.5, 0.7, 0.9])
_MAX_LOG_SLOPE = 6
_PRIOR_LOG_ODDS = -2.5  # that the scores are informative


class _Prior(NamedTuple):
    softness: float
    """The logarithm turns linear below this fraction of a class's frequency."""
    slope: float
    precision: float
    """Of the mean log-slope."""
    smoothness: float
    """The precision of the difference between neighboring log-slopes."""
    bias_std: float


_LEAST_SQUARES_PRIOR = _Prior(0.5, 1.5, 1, 2, 0.2)
_LOGISTIC_PRIOR = _Prior(0.03, 0.9, 40, 20, 0.05)  # such scores are nearly calibrated


class ProbabilityLink(NamedTuple):
    """One link for all classes, or one for each label, along the first axis."""

    is_multiclass: bool
    softness: HostArray
    knots: HostArray
    slopes: HostArray
    biases: HostArray
    frequencies: HostArray
    """Of the classes, or of a label's absence and presence."""
    shrinkage: HostArray
    """The posterior probability that the frequencies predict better than the scores."""

    @classmethod
    def fit(
        cls,
        scores: HostArray,
        labels: HostArray,
        weights: HostArray,
        task: Task,
        multiplicities: HostArray | float = 1.0,
        class_totals: HostArray | None = None,
        units: Index | None = None,
        is_logistic: bool = False,
    ) -> ProbabilityLink:
        """Minimize the log loss of held-out ``scores``, with a prior on the slopes.

        ``labels`` are 0 or 1. ``class_totals`` is the weight of each class in the whole
        training set, as :func:`sum_class_weights` returns it. ``units`` labels samples
        that are correlated.
        """
        is_multiclass = task == "multiclass"
        indicators, weights = (
            expand_class_indicators(labels, is_multiclass),
            weights * multiplicities,
        )
        totals = (
            sum_class_weights(2 * labels - 1, weights, task)
            if class_totals is None
            else class_totals
        )
        frequencies = (totals / totals.sum(axis=1, keepdims=True)).clip(1e-12)
        # Kish's effective sample size sets the weight of the data against the prior.
        weights = weights * weights.sum() / (weights @ (weights / multiplicities) or 1)
        if units is not None:
            errors = weights[:, None] * (2 * labels - 1 - scores)
            weights = weights / compute_design_effect(errors, units).mean().clip(
                max=(len(units) / len(np.unique(units))) ** 0.7
            )
        smallest = (
            np.median(frequencies, axis=1) if is_multiclass else frequencies.min(axis=1)
        )
        prior = _LOGISTIC_PRIOR if is_logistic else _LEAST_SQUARES_PRIOR
        softness = prior.softness * smallest.clip(1e-4)
        inputs = _transform_scores(scores, softness, is_multiclass)
        fits = [
            _fit_slopes(inputs[:, j], indicators[:, j], weights, frequencies[j], prior)
            for j in range(len(softness))
        ]
        knots, slopes, biases, shrinkage = map(np.array, zip(*fits, strict=True))
        return cls(
            is_multiclass, softness, knots, slopes, biases, frequencies, shrinkage
        )

    def compute_log_probabilities(self, scores: HostArray) -> HostArray:
        """Return an array of shape (n_samples, n_links, n_classes or 2)."""
        inputs = _transform_scores(
            scores.astype(float), self.softness, self.is_multiclass
        )
        logits = _apply_slopes(
            inputs, self.knots.T[..., None], self.slopes.T[..., None]
        )
        logs, shrinkage = (
            log_softmax(logits + self.biases, axis=2),
            self.shrinkage[:, None],
        )
        if shrinkage.any():
            with np.errstate(divide="ignore"):
                logs = np.logaddexp(
                    logs + np.log1p(-shrinkage), np.log(shrinkage * self.frequencies)
                )
        overtaken = np.nonzero(logs.argmax(axis=2) != logits.argmax(axis=2))
        logs[overtaken] = _restore_argmax(logs[overtaken], logits[overtaken])
        return np.asarray(logs)

    def compute_log_losses(self, scores: HostArray, labels: HostArray) -> HostArray:
        indicators = expand_class_indicators(labels, self.is_multiclass)
        return np.asarray(
            -(indicators * self.compute_log_probabilities(scores)).sum(axis=(1, 2))
        )


def _transform_scores(
    scores: HostArray, softness: HostArray, is_multiclass: bool
) -> HostArray:
    """Return the link's inputs. The absence of a label has the input 0."""
    present = np.arcsinh((1 + scores) / (2 * softness))
    if is_multiclass:
        return np.asarray(present[:, None])
    return np.dstack([0 * scores, present - np.arcsinh((1 - scores) / (2 * softness))])


def _apply_slopes(inputs: HostArray, knots: HostArray, slopes: HostArray) -> HostArray:
    edges = [-np.inf, *knots, np.inf]
    return np.asarray(
        sum(
            slope * inputs.clip(edges[k], edges[k + 1])
            for k, slope in enumerate(slopes)
        )
    )


def _fit_slopes(
    inputs: HostArray,
    indicators: HostArray,
    weights: HostArray,
    frequencies: HostArray,
    prior: _Prior,
) -> tuple[HostArray, HostArray, HostArray, float]:
    """Return one link's knots, slopes, biases and shrinkage."""
    inputs, indicators, weights = (
        each[weights > 0] for each in (inputs, indicators, weights)
    )
    count = len(_KNOT_LEVELS) + 1
    if not len(inputs):
        return 0 * _KNOT_LEVELS, np.full(count, prior.slope), 0 * frequencies, 0.0
    # The observations may be a subsample, but the frequencies are known from all data.
    observed = weights @ indicators / weights.sum()
    weights = weights * (indicators @ (frequencies / observed.clip(1e-12)).clip(0.5, 2))
    relevant = inputs[:, 1]
    if inputs[:, 0].any():  # the inputs of the true class and of its top rival
        rivals = np.where(indicators < 0.5, inputs, inputs.min()).max(axis=1)
        relevant = np.append((inputs * indicators).sum(axis=1), rivals)
    knots = np.quantile(relevant, _KNOT_LEVELS)
    pieces, anchors = np.searchsorted(knots, inputs), np.append(knots[0], knots)
    offsets = inputs - anchors[pieces]
    # The link at each piece's anchor is this matrix times the slopes.
    cumulative = np.tril(np.tile(np.append(np.diff(anchors), 0), (count, 1)), -1)
    differences = np.diff(np.eye(count), axis=0)
    precision = (
        prior.smoothness * differences.T @ differences + prior.precision / count**2
    )

    def unpack_parameters(parameters: HostArray) -> tuple[HostArray, HostArray]:
        return prior.slope * np.exp(parameters[:count]), prior.bias_std * parameters[
            count:
        ]

    def compute_objective(parameters: HostArray) -> tuple[float, HostArray]:
        slopes, biases = unpack_parameters(parameters)
        logs = log_softmax(
            (cumulative @ slopes)[pieces] + slopes[pieces] * offsets + biases, axis=1
        )
        errors = weights[:, None] * (np.exp(logs) - indicators)
        by_slope = np.bincount(pieces.ravel(), errors.ravel(), count) @ cumulative
        by_slope += np.bincount(pieces.ravel(), (errors * offsets).ravel(), count)
        by_bias = errors.sum(axis=0)
        penalty = np.append(precision @ parameters[:count], parameters[count:])
        loss = parameters @ penalty / 2 - weights @ (indicators * logs).sum(axis=1)
        return loss, np.r_[by_slope * slopes, prior.bias_std * by_bias] + penalty

    bounds = [(-_MAX_LOG_SLOPE, _MAX_LOG_SLOPE)] * count + [(None, None)] * len(
        frequencies
    )
    result = minimize(
        compute_objective,
        np.zeros(len(bounds)),
        jac=True,
        method="L-BFGS-B",
        bounds=bounds,
    )
    evidence = -weights @ (indicators @ np.log(frequencies)) - result.fun
    shrinkage = float(expit(-evidence - _PRIOR_LOG_ODDS))
    return knots, *unpack_parameters(result.x), shrinkage * (shrinkage > 1e-12)


def _restore_argmax(logs: HostArray, logits: HostArray) -> HostArray:
    """Level the class with the top logit and those that have overtaken it."""
    probabilities, top = np.exp(logs), logits.argmax(axis=1, keepdims=True)
    own = np.take_along_axis(probabilities, top, 1)
    rivals = -np.sort(-np.where(probabilities > own, probabilities, 0), axis=1)
    level = ((own + rivals.cumsum(axis=1)) / (2 + np.arange(logs.shape[1]))).max(
        axis=1, keepdims=True
    )
    leveled = np.minimum(probabilities, np.maximum(level, own))
    np.put_along_axis(leveled, top, np.maximum(level, own), 1)
    # A trace of the logits breaks the ties, and keeps the order of the samples.
    return np.asarray(
        np.log((0.999 * leveled + 0.001 * softmax(logits, axis=1)).clip(1e-300))
    )
