"""Residuals of training samples under models that did not see them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._arrays import FLOAT64, HostArray, Index, InputMatrix, split_range
from .._operator import get_row_bytes
from .._preprocessing import (
    Dataset,
    Task,
    assign_folds,
    average_by_label,
    join_some_replicates,
    label_leave_out_units,
)
from ..backends import Backend
from .posterior import Posterior
from .variances import LooPredictions

MAX_OBSERVATIONS = 3000

_FOLD_COUNT = 5
_SUFFICIENT_UNIT_COUNT = 1000  # after which further folds are skipped
_SUFFICIENT_LOGISTIC_COUNT = 250  # since log-odds need little correction

type FoldFitter = Callable[[Dataset], Posterior]


class CalibrationSamples(NamedTuple):
    """The training samples of positive weight, before duplicates were merged."""

    indices: Index
    """The row of X that holds each sample's features."""
    positions: Index
    """The number of its set of duplicates."""
    targets: HostArray
    weights: HostArray
    groups: Index | None = None
    reserved: Index | None = None
    """The samples that were withheld from selection, if any were."""


class Observations(NamedTuple):
    """A subsample of the measurements. Copies count as one, of their total weight."""

    samples: Index
    """The first of the training samples that each stands for."""
    weights: HostArray
    multiplicities: HostArray
    """The inverse of the probability with which each was drawn."""
    units: Index
    """Observations of one unit are left out together."""
    positions: Index


class HeldOutResiduals(NamedTuple):
    observations: Observations
    targets: HostArray
    residuals: HostArray
    stds: HostArray
    """Of the function at each observation, under the model that did not see it."""
    noise_stds: HostArray
    """That model's noise level for a sample of weight 1."""


def label_units(samples: CalibrationSamples, task: Task) -> Index:
    """Return the group of each sample or, without groups, its set of copies."""
    if samples.groups is not None:
        return samples.groups
    units = label_leave_out_units(samples.positions, samples.targets, task)
    return (
        units
        if units is samples.positions
        else join_some_replicates(units, samples.positions)
    )


def draw_observations(
    samples: CalibrationSamples,
    units: Index,
    importances: HostArray | None = None,
    count: int = MAX_OBSERVATIONS,
) -> Observations:
    """Draw about ``count`` observations, mostly in proportion to their importances.

    ``importances`` has a value for each set of duplicates.
    """
    eligible = np.arange(len(units)) if samples.reserved is None else samples.reserved
    weights = samples.weights[eligible]
    if samples.positions.max() + 1 < len(units):
        projection = samples.targets[eligible] @ np.sin(
            1.0 + np.arange(samples.targets.shape[1])
        )
        values = np.round((projection - projection[0]) / (np.ptp(projection) or 1), 7)
        keys = np.column_stack([units[eligible], samples.positions[eligible], values])
        _, first, labels = np.unique(
            keys, axis=0, return_index=True, return_inverse=True
        )
        eligible, weights = eligible[first], np.bincount(labels, weights)

    drawn, probabilities = np.arange(len(eligible)), np.ones(len(eligible))
    if len(eligible) > count:
        probabilities *= count / len(eligible)
        if (
            importances is not None
            and (own := importances[samples.positions[eligible]]).any()
        ):
            probabilities = np.minimum(
                probabilities / 4 + 0.75 * count * own / own.sum(), 1
            )
        # Systematic sampling in order of importance, which covers every level.
        order = np.random.default_rng(0).permutation(len(eligible))
        order = order[np.argsort(probabilities[order], kind="stable")]
        drawn = order[
            np.diff(np.floor(np.cumsum(probabilities[order]) + 0.5), prepend=0) > 0
        ]
    return Observations(
        eligible[drawn],
        weights[drawn],
        1 / probabilities[drawn],
        units[eligible[drawn]],
        samples.positions[eligible[drawn]],
    )


def compute_design_effect(values: HostArray, units: Index) -> HostArray:
    """Return how much correlation within units inflates each column mean's variance."""
    deviations = values - values.mean(axis=0)
    means, counts = average_by_label(deviations, units, np.ones(len(units)))
    ratios = ((counts[:, None] * means) ** 2).sum(axis=0) / (
        (deviations**2).sum(axis=0) + 1e-300
    )
    return np.asarray(ratios.clip(1, len(units) / np.count_nonzero(counts)))


def split_samples(X: InputMatrix, count: int, max_memory: int | None) -> list[slice]:
    """Split ``count`` samples into chunks that take a small part of ``max_memory``."""
    return split_range(count, (max_memory or 2**31) // (30 * get_row_bytes(X)))


def convert_loo_residuals(
    samples: CalibrationSamples,
    units: Index,
    observations: Observations,
    loo: LooPredictions,
) -> tuple[HostArray, HostArray]:
    """Convert the leave-one-out results of merged duplicates to those of units.

    Returns each observation's residual, and the factor by which the replicates that
    stay in the training set reduce its variance.
    """

    def average_within(labels: Index) -> list[HostArray]:
        averages = average_by_label(samples.targets, labels, samples.weights)
        return [each[labels[observations.samples]] for each in averages]

    set_means, set_weights = average_within(samples.positions)
    unit_means, unit_weights = average_within(units)
    fraction = np.minimum(unit_weights / set_weights, 1)[:, None]
    remainder = np.where(fraction < 1 - 1e-9, 1 - fraction, 0)
    # How far the prediction moves toward the remaining replicates' mean, per weight.
    gain = (
        loo.leverages
        / np.maximum(1 - loo.leverages * fraction, 1e-12)
        * (remainder > 0)
    )
    shift = gain * (remainder * loo.residuals - fraction * (unit_means - set_means))
    deviations = samples.targets[observations.samples] - set_means
    return loo.residuals + deviations - shift, (1 - gain * remainder).clip(0)


def restore_class_frequencies(
    scores: HostArray,
    totals: HostArray,
    removed: HostArray,
    task: Task,
    weight_sums: HostArray | float = 1.0,
) -> HostArray:
    """Correct held-out scores for the class weight that was left out with them.

    A held-out sample's own class is rarer in training, which matters for small classes.
    ``totals`` and ``removed`` have the layout of :func:`expand_class_indicators`.
    """
    is_multiclass = task == "multiclass"
    probabilities = expand_class_indicators((scores + 1) / 2, is_multiclass)
    weight_sums = np.broadcast_to(weight_sums, scores.shape).clip(0, 1)
    weight_sums = weight_sums[:, None] if is_multiclass else weight_sums[..., None]
    from_kernel = probabilities - (1 - weight_sums) * totals / totals.sum(
        axis=-1, keepdims=True
    )
    growth = removed / np.maximum(totals - removed, removed + 1e-300)
    bounded = probabilities.clip(1e-12)
    growth = growth - (growth * bounded).sum(axis=2, keepdims=True) / bounded.sum(
        axis=2, keepdims=True
    )
    shifts = 2 * from_kernel * growth
    return np.asarray(scores + (shifts[:, 0] if is_multiclass else shifts[..., 1]))


def expand_class_indicators(labels: HostArray, is_multiclass: bool) -> HostArray:
    """Return shape (n_samples, 1, n_classes), or (n_samples, n_labels, 2)."""
    return labels[:, None] if is_multiclass else np.dstack([1 - labels, labels])


def sum_class_weights(targets: HostArray, weights: HostArray, task: Task) -> HostArray:
    """Return each class's total weight, given its codes of -1 and +1."""
    return np.tensordot(
        weights, expand_class_indicators((targets + 1) / 2, task == "multiclass"), 1
    )


def cross_validate_by_refitting(
    X: InputMatrix,
    samples: CalibrationSamples,
    task: Task,
    fit_fold: FoldFitter,
    compute_variances: Callable[[Posterior, InputMatrix], HostArray],
    host: Backend,
) -> HeldOutResiduals:
    """Refit without each fold of the units, and predict that fold."""
    units = label_units(samples, task)
    observations = draw_observations(samples, units)
    scored_units = np.unique(observations.units)
    eligible = np.arange(len(units)) if samples.reserved is None else samples.reserved
    folds = np.full(len(units), -1)
    # Reserved samples are a small fraction, so one fold holds them all.
    folds[eligible] = assign_folds(
        units[eligible], _FOLD_COUNT if samples.reserved is None else 1
    )
    dataset, rows = _rebuild_dataset(X, samples, task)

    parts, unit_count = [], 0
    for fold in np.unique(folds[observations.samples]):
        scored = Observations(
            *(each[folds[observations.samples] == fold] for each in observations)
        )
        posterior = fit_fold(dataset.exclude_samples(rows[folds == fold]))
        queries, data = dataset.X[rows[scored.samples]], posterior.data
        predictions = posterior.model.trend.estimate_targets(
            posterior.model.evaluate(queries, host, FLOAT64)
        )
        if task != "regression":
            totals, removed = (
                sum_class_weights(samples.targets, samples.weights * mask, task)
                for mask in (1, folds == fold)
            )
            predictions = restore_class_frequencies(predictions, totals, removed, task)
        residuals = samples.targets[scored.samples] - predictions
        stds = data.signal_std * np.sqrt(compute_variances(posterior, queries))
        noise_stds = np.broadcast_to(posterior.noise_std, residuals.shape)
        parts.append((*scored, residuals, stds, noise_stds))
        unit_count += len(np.unique(scored.units))
        if (
            unit_count >= _SUFFICIENT_UNIT_COUNT
            and len(scored_units) > 2 * _SUFFICIENT_UNIT_COUNT
        ) or (
            posterior.model.trend.is_logistic
            and unit_count >= _SUFFICIENT_LOGISTIC_COUNT
        ):
            break
    *fields, residuals, stds, noise_stds = map(np.concatenate, zip(*parts, strict=True))
    observations = Observations(*fields)
    return HeldOutResiduals(
        observations, samples.targets[observations.samples], residuals, stds, noise_stds
    )


def _rebuild_dataset(
    X: InputMatrix, samples: CalibrationSamples, task: Task
) -> tuple[Dataset, Index]:
    """Return the training data, and the row that each sample has in it."""
    rows = samples.indices
    if len(np.unique(rows)) < len(rows):  # X holds each set of duplicates once
        X, rows = X[rows], np.arange(len(rows))

    def scatter_values(values: HostArray) -> HostArray:
        out = np.repeat(values[:1], X.shape[0], axis=0)
        out[rows] = values
        return out

    weights = np.bincount(rows, samples.weights, X.shape[0])
    groups = None if samples.groups is None else scatter_values(samples.groups)
    return Dataset(X, scatter_values(samples.targets), weights, task, groups), rows
