"""The marginal likelihood and the leave-one-out predictions of all training samples."""

import numpy as np

from .._arrays import HostArray
from .._preprocessing import average_by_label, label_leave_out_units
from ..backends import Backend
from .posterior import Posterior
from .residuals import CalibrationSamples, Observations, convert_loo_residuals
from .variances import LooPredictions


def compute_log_likelihoods(
    posterior: Posterior, samples: CalibrationSamples, host: Backend
) -> HostArray:
    """Return each output's log likelihood, restricted if the trend is a polynomial."""
    data, polynomial = posterior.data, posterior.model.trend.polynomial
    variance, count = (
        data.signal_std**2,
        len(data.weights) - (polynomial.term_count if polynomial else 0),
    )
    means = _center_targets(posterior, samples)
    quadratic_form, log_determinants = posterior.compute_likelihood_terms(
        means - data.mean, host
    )
    units = label_leave_out_units(samples.positions, samples.targets, "regression")
    unit_weights = np.bincount(units, samples.weights)  # copies count as one sample
    if (extra_count := len(unit_weights) - len(means)) and np.min(data.alpha) > 0:
        # Merged replicates deviate from their mean by noise alone.
        deviations = (
            samples.targets
            - average_by_label(samples.targets, samples.positions, samples.weights)[0][
                samples.positions
            ]
        )
        quadratic_form += samples.weights @ deviations**2 / data.alpha
        log_determinants = (
            log_determinants
            + extra_count * np.log(data.alpha)
            + np.log(data.weights).sum()
            - np.log(unit_weights).sum()
        )
        count += extra_count
    return np.asarray(
        -(
            quadratic_form / variance
            + log_determinants
            + count * np.log(2 * np.pi * variance)
        )
        / 2
    )


def predict_all_loo(
    posterior: Posterior, samples: CalibrationSamples, refits_mean: bool, host: Backend
) -> tuple[HostArray, HostArray]:
    """Return each sample's prediction without its copies, and the variance there."""
    posterior.prepare_full_loo(host)
    means, each_sample = (
        _center_targets(posterior, samples),
        np.arange(len(samples.weights)),
    )
    loo = posterior.predict_loo(np.arange(len(means)), means, host)
    loo = LooPredictions(*(each[samples.positions] for each in loo))
    observations = Observations(
        each_sample,
        samples.weights,
        np.ones(len(each_sample)),
        each_sample,
        samples.positions,
    )
    units = label_leave_out_units(samples.positions, samples.targets, "regression")
    residuals, reductions = convert_loo_residuals(samples, units, observations, loo)
    predictions = samples.targets - residuals
    if refits_mean:
        weights = np.bincount(units, samples.weights)[units, None]
        shifts = (
            weights
            * (posterior.data.mean - samples.targets)
            / (samples.weights.sum() - weights)
        )
        predictions += shifts * (1 - loo.weight_sums) * reductions
    # Without such a sample or a replicate of it, the trend is undetermined.
    is_alone = (
        np.bincount(samples.positions[np.unique(units, return_index=True)[1]]) == 1
    )
    is_undetermined = (
        np.isin(samples.positions, posterior.unscorable_positions)
        & is_alone[samples.positions]
    )
    predictions[is_undetermined] = np.nan
    return predictions, np.where(
        is_undetermined[:, None],
        np.inf,
        loo.variances * reductions
        + np.broadcast_to(posterior.data.nugget, len(means))[samples.positions, None],
    )


def _center_targets(posterior: Posterior, samples: CalibrationSamples) -> HostArray:
    """Return the mean target of each distinct sample, less any additive trend."""
    means, model = (
        average_by_label(samples.targets, samples.positions, samples.weights)[0],
        posterior.model,
    )
    return (
        means - model.trend.evaluate(model.X[model.indices])
        if model.trend.additive
        else means
    )
