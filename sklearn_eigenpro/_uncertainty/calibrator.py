"""Calibrates probabilities, intervals and standard deviations on first use."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from threading import RLock
from typing import Literal

import numpy as np
from scipy.special import ndtri

from .._arrays import HostArray, Index, InputMatrix
from .._preprocessing import (
    Task,
    average_by_label,
    cap_largest_weight,
    find_scorable,
    infer_groups,
)
from ..backends import Backend, NumpyBackend
from .intervals import IntervalModel
from .posterior import Posterior
from .probabilities import ProbabilityLink
from .residuals import (
    MAX_OBSERVATIONS,
    CalibrationSamples,
    FoldFitter,
    HeldOutResiduals,
    convert_loo_residuals,
    cross_validate_by_refitting,
    draw_observations,
    expand_class_indicators,
    label_units,
    restore_class_frequencies,
    split_samples,
    sum_class_weights,
)
from .variances import LooPredictions

# Beyond this many samples, posterior variances cost far more than a prediction.
_MAX_SIZE_FOR_POSTERIOR_INTERVALS = 3000
_STD_COVERAGE = 0.95
_MIN_SIZE_FOR_WEIGHT_CAP, _MAX_WEIGHT_RATIO = 20, 0.1

type LooPredictor = Callable[[Index, Backend, bool], LooPredictions]
"""Takes positions of distinct samples, and whether their variances are needed."""

type VarianceKind = Literal["none", "posterior", "nearest"]


@dataclass
class Calibration:
    """What has been calibrated so far. It is saved with the model."""

    link: ProbabilityLink | None = None
    intervals: IntervalModel | None = None
    std_factor: HostArray | None = None


@dataclass
class Calibrator:
    """Obtains held-out residuals in closed form where valid, else by refitting."""

    posterior: Posterior
    calibration: Calibration
    task: Task
    X: InputMatrix
    samples: CalibrationSamples | None
    fit_fold: FoldFitter | None
    """None for a model that was saved without the parameters of its fit."""
    is_tuned: bool
    """Whether the kernel or the metric was selected on the training samples."""
    predict_loo: LooPredictor | None = None
    """Replaces the posterior's method, for a model that is not its exact mean."""
    _residuals: dict[VarianceKind, HeldOutResiduals] = field(default_factory=dict)
    _lock: RLock = field(default_factory=RLock)

    def get_link(self) -> ProbabilityLink:
        with self._lock:
            if self.calibration.link is None:
                self.calibration.link = self._fit_link()
            return self.calibration.link

    def get_intervals(self) -> IntervalModel:
        with self._lock:
            if self.calibration.intervals is None:
                is_small = (
                    len(self.posterior.model.indices)
                    <= _MAX_SIZE_FOR_POSTERIOR_INTERVALS
                    or self.posterior.model.trend.polynomial is not None
                )
                held_out = self._get_residuals("posterior" if is_small else "nearest")
                assert self.samples is not None
                rows = self.samples.indices[held_out.observations.samples]
                with self._start_session() as host:
                    self.calibration.intervals = IntervalModel.fit(
                        held_out, self.X, rows, self.posterior, is_small, host
                    )
            return self.calibration.intervals

    def get_signal_std(self) -> HostArray:
        """Return the signal's std, increased if tuning has made it overconfident."""
        with self._lock:
            if self.is_tuned and self.calibration.std_factor is None:
                self.calibration.std_factor = _compute_std_factor(
                    self._get_residuals("posterior")
                )
        factor = self.calibration.std_factor
        return self.posterior.data.signal_std * (1 if factor is None else factor)

    @cached_property
    def _grouped_samples(self) -> CalibrationSamples | None:
        samples = self.samples
        if samples is None or samples.groups is not None or not self.fit_fold:
            return samples
        groups = infer_groups(
            self.X, samples.indices, samples.positions, samples.targets, self.task
        )
        return samples._replace(groups=groups)

    def _fit_link(self) -> ProbabilityLink:
        samples, held_out = self._grouped_samples, self._get_residuals("none")
        assert samples is not None
        observations, labels = held_out.observations, (held_out.targets + 1) / 2
        totals = sum_class_weights(
            samples.targets, cap_largest_weight(samples.weights), self.task
        )
        weights = observations.weights
        if len(weights) >= _MIN_SIZE_FOR_WEIGHT_CAP:
            weights = cap_largest_weight(weights, _MAX_WEIGHT_RATIO)
        if self.task == "multiclass" or samples.groups is not None:
            units = label_units(samples, self.task)
            weights = (
                weights
                * find_scorable(samples.targets, units, self.task)[observations.samples]
            )
        scores = held_out.targets - held_out.residuals
        return ProbabilityLink.fit(
            scores,
            labels,
            weights,
            self.task,
            observations.multiplicities,
            totals,
            observations.units,
            self.posterior.model.trend.is_logistic,
        )

    def _get_residuals(self, kind: VarianceKind) -> HeldOutResiduals:
        samples = self._grouped_samples
        if samples is None:  # fit suppressed an error here, so raise it now
            with self._start_session() as host:
                self.posterior.compute_loo_variances(np.arange(1), host)
        assert samples is not None

        def compute_variances(posterior: Posterior, X: InputMatrix) -> HostArray:
            if kind == "none":
                return np.zeros((X.shape[0], 1))
            if kind == "nearest":
                return posterior.compute_nearest_variances(X, host)
            return posterior.compute_variances(X, host)

        if kind not in self._residuals:
            needs_refit = (
                samples.groups is not None
                or self.posterior.model.trend.additive
                or (self.is_tuned and samples.reserved is None)
            )
            with self._start_session() as host:
                if (
                    needs_refit
                    and self.fit_fold
                    and np.ptp(label_units(samples, self.task))
                ):
                    self._residuals[kind] = cross_validate_by_refitting(
                        self.X,
                        samples,
                        self.task,
                        self.fit_fold,
                        compute_variances,
                        host,
                    )
                else:
                    self._residuals[kind] = self._compute_loo_residuals(
                        samples, kind, host
                    )
        return self._residuals[kind]

    def _compute_loo_residuals(
        self, samples: CalibrationSamples, kind: VarianceKind, host: Backend
    ) -> HeldOutResiduals:
        posterior, data = self.posterior, self.posterior.data
        units, importances = label_units(samples, self.task), None
        if kind == "none" and self.predict_loo is None:
            # A link depends mostly on the hard samples, which have large coefficients.
            importances = np.linalg.norm(posterior.dual_coef, axis=1)
        is_eligible = ~np.isin(samples.positions, posterior.unscorable_positions)
        if not is_eligible.any():
            raise ValueError(
                f"Each of the {len(is_eligible)} samples is needed to determine the "
                "trend, so none can be held out for calibration. Add samples."
            )
        reserved = samples.reserved
        if not is_eligible.all():
            reserved = (
                np.flatnonzero(is_eligible)
                if reserved is None
                else reserved[is_eligible[reserved]]
            )
        observations = draw_observations(
            samples._replace(reserved=reserved), units, importances
        )
        positions, inverse = np.unique(
            samples.positions[observations.samples], return_inverse=True
        )
        if self.predict_loo:
            loo = self.predict_loo(positions, host, kind == "posterior")
        else:
            means = average_by_label(
                samples.targets, samples.positions, samples.weights
            )[0]
            loo = posterior.predict_loo(positions, means, host, kind == "none")
        loo = LooPredictions(*(each[inverse] for each in loo))
        residuals, reductions = convert_loo_residuals(samples, units, observations, loo)
        if self.task != "regression":
            targets = samples.targets[observations.samples]
            removed = observations.weights[:, None, None] * expand_class_indicators(
                (targets + 1) / 2, self.task == "multiclass"
            )
            totals = sum_class_weights(samples.targets, samples.weights, self.task)
            residuals = targets - restore_class_frequencies(
                targets - residuals, totals, removed, self.task, loo.weight_sums
            )
        variances = loo.variances
        if kind == "nearest":
            rows = samples.indices[observations.samples]
            # Centers are not training samples, so none of them has to be excluded.
            variances = np.concatenate(
                [
                    posterior.compute_nearest_variances(
                        self.X[rows[chunk]],
                        host,
                        None if self.predict_loo else positions[inverse[chunk]],
                    )
                    for chunk in split_samples(
                        self.X, len(rows), posterior.model.max_memory
                    )
                ]
            )
            reductions = reductions == 1  # a remaining replicate is at distance 0
        noise_stds = np.broadcast_to(posterior.noise_std, residuals.shape)
        stds = data.signal_std * np.sqrt(variances * reductions)
        return HeldOutResiduals(
            observations,
            samples.targets[observations.samples],
            residuals,
            stds,
            noise_stds,
        )

    def _start_session(self) -> AbstractContextManager[Backend]:
        size, feature_count = (
            len(self.posterior.model.indices),
            self.posterior.model.X.shape[1],
        )
        return NumpyBackend().session(
            size * (min(size, MAX_OBSERVATIONS) + size // 2), feature_count
        )


def _compute_std_factor(held_out: HeldOutResiduals) -> HostArray:
    """Return the factor of at least 1 by which held-out residuals exceed their stds."""
    noise_stds = held_out.noise_stds / np.sqrt(held_out.observations.weights)[:, None]
    stds = np.hypot(held_out.stds, noise_stds)
    scores = abs(held_out.residuals) / np.where(stds > 0, stds, np.inf)
    quantiles = np.quantile(scores, _STD_COVERAGE, axis=0, method="weibull")
    return np.asarray(np.maximum(quantiles / ndtri((1 + _STD_COVERAGE) / 2), 1))
