"""Gaussian pseudo-observations for a logistic link, by expectation propagation."""

import numpy as np
from scipy.special import expit, logit

from .._arrays import HostArray

# This fraction of the labels is taken to be drawn at random, which bounds the
# influence of a mislabeled sample.
_LABEL_NOISE = 0.02
_MAX_STEP = 50  # from a logit to its pseudo-observation
_MIN_CURVATURE = 0.01  # relative to that at the class frequency


def compute_pseudo_observations(
    labels: HostArray,
    weights: HostArray,
    logits: HostArray | None,
    variances: HostArray,
) -> tuple[HostArray, HostArray]:
    """Return targets and precisions with which least squares fits the log-odds.

    ``labels`` lie in [0, 1]. ``logits`` and ``variances`` are each sample's posterior
    without its own label; None stands for the logit of the class frequency.
    """
    frequency = (weights @ labels + 0.5) / (weights.sum() + 1)
    logits = np.full(len(labels), logit(frequency)) if logits is None else logits
    attenuation = (1 + np.pi / 8 * variances) ** -0.5
    p = expit(attenuation * logits)

    def compute_credibility(probability: HostArray, prior: float) -> HostArray:
        genuine = (1 - _LABEL_NOISE) * probability
        return np.asarray(genuine / (genuine + _LABEL_NOISE * prior))

    slopes = labels * (1 - p) * compute_credibility(p, frequency)
    slopes -= (1 - labels) * p * compute_credibility(1 - p, 1 - frequency)
    floor = np.maximum(
        _MIN_CURVATURE * frequency * (1 - frequency), abs(slopes) / _MAX_STEP
    )
    curvatures = np.maximum(p * (1 - p), floor) * attenuation**2
    return (
        logits + attenuation * slopes / curvatures,
        weights * curvatures / (1 - variances * curvatures),
    )
