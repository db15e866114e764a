"""Connects ``metric="learn"`` to the learners of the transform and of the trend."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from operator import itemgetter
from typing import Any

import numpy as np

from .._arrays import HostArray, Index
from .._model import Trend
from .._preprocessing import ColumnEncoder, Dataset
from .._problems import KernelSystem
from .._selection import (
    MIN_ALPHA,
    STEP_COUNT,
    JointFit,
    ProgressFactory,
    SearchSpace,
    SelectionData,
    TrendEstimator,
    TrendSamples,
    draw_learning_indices,
    learn_jointly,
    select_hyperparameters,
)
from ..backends import Backend, NumpyBackend
from ..kernels import DistanceKernel
from .parameters import Parameters, is_among

_MIN_SAMPLES, _MAX_COLUMNS = 20, 256

# A smaller alpha means a sharp class boundary, which least squares may fit better.
_SHARP_BOUNDARY_ALPHA = 0.1
_MAX_LOCAL_TREND_SIZE = 20_000
_HOST_SESSION_ENTRIES = 2**23


def can_fit_trend(parameters: Parameters, system: KernelSystem, weight: float) -> bool:
    """Return whether the model gets an additive trend, given the typical ``weight``."""
    alpha = parameters["alpha"]
    return (
        parameters["fit_intercept"]
        and system.groups is None  # the trend would fit the groups' own deviations
        and len(parameters["columns"]["kinds"]) <= _MAX_COLUMNS
        and (
            is_among(alpha, ("auto", "cv"))
            or (
                np.size(alpha) == 1
                and not isinstance(alpha, str)
                and np.min(alpha) >= MIN_ALPHA * weight
            )
        )
    )


def learn_metric_with_trend(
    parameters: Parameters,
    system: KernelSystem,
    data: SelectionData,
    kernels: dict[Any, Any],
    auto_range: tuple[float, float],
    rng: np.random.Generator,
    start_progress: ProgressFactory,
) -> tuple[Any, dict[str, Any], dict[str, HostArray]] | None:
    """Return the kernel's name, the metric and ``cv_results_``.

    Returns None for data that the kernel fits better alone: tiny or free of noise.
    """
    if len(data.targets) < _MIN_SAMPLES or not np.ptp(data.targets, axis=0).any():
        return None
    alpha, weight = parameters["alpha"], data.measurement_weight
    lowest, highest = (
        {"auto": auto_range, "cv": (0, np.inf)}[alpha]
        if isinstance(alpha, str)
        else (float(np.min(alpha)),) * 2
    )
    seed, backend = int(rng.spawn(1)[0].integers(2**31)), data.operator.backend
    indices = draw_learning_indices(data, np.random.default_rng(seed))
    alpha_range = lowest / weight, highest / weight

    def learn_kernels(is_logistic: bool) -> dict[Any, JointFit]:
        samples = _collect_samples(parameters, system, data, indices, is_logistic)
        advance = start_progress(len(kernels) * STEP_COUNT)
        with start_host_session(backend, samples.X.shape[1]) as host:
            fits = {
                name: learn_jointly(
                    samples, kernel, backend, host, alpha_range, seed, advance
                )
                for name, kernel in kernels.items()
            }
        # Class probabilities are half of the -1/+1 codes.
        scale = 2 / data.target_scale if is_logistic else 1
        return {
            name: fit._replace(errors=fit.errors * scale**2)
            for name, fit in fits.items()
        }

    def find_best(fits: dict[Any, JointFit]) -> tuple[float, Any]:
        return min(
            ((fit.errors.mean(), name) for name, fit in fits.items()), key=itemgetter(0)
        )

    # A calibration fold must use the loss of the model that it stands for.
    is_logistic = parameters.get("is_logistic", _is_binary(system.dataset))
    error, name = find_best(fits := learn_kernels(is_logistic))
    is_open = is_logistic and "is_logistic" not in parameters
    if is_open and fits[name].alpha < _SHARP_BOUNDARY_ALPHA:
        others = learn_kernels(False)
        if find_best(others)[0] < error:
            is_logistic, fits, (error, name) = False, others, find_best(others)
    is_noise_free = min(fits[name].alpha, error) < 3 * MIN_ALPHA
    if is_noise_free and not lowest and not kernels[name].has_cusp:
        return None

    with np.errstate(over="ignore"):
        errors = [np.mean(each.errors * data.target_scale**2) for each in fits.values()]
    cv_results = {
        "alpha": np.array([each.alpha * weight for each in fits.values()]),
        "mean_squared_error": np.array(errors),
    }
    cv_results |= {"kernel": np.array(list(fits))} if len(fits) > 1 else {}
    trend_settings = {"alpha": fits[name].alpha, "is_logistic": is_logistic}
    return name, fits[name].transform.to_dict() | {"trend": trend_settings}, cv_results


def subtract_additive_trend(
    parameters: Parameters,
    system: KernelSystem,
    alpha: float,
    is_logistic: bool,
    is_local: bool,
) -> tuple[Trend, Dataset]:
    """Return the trend, and the regression dataset that is left to the kernel."""
    dataset, training_set, kernel = system.dataset, system.training_set, system.kernel
    data = system.build_selection_data(counts_replicates=True)
    indices, is_logistic = (
        np.arange(len(data.targets)),
        is_logistic and _is_binary(dataset),
    )
    # A logistic fit must reweight every sample. Otherwise the leaves fit the remainder.
    if is_local and not is_logistic:
        indices = np.sort(
            np.random.default_rng(0).permutation(indices)[:_MAX_LOCAL_TREND_SIZE]
        )
    samples = _collect_samples(parameters, system, data, indices, is_logistic)
    assert isinstance(kernel, DistanceKernel)
    with start_host_session(data.operator.backend, samples.X.shape[1]) as host:
        estimator = TrendEstimator(samples, host)
        estimator.refit_under_kernel(
            data.operator.backend.to_host(
                system.operator.load_points(indices).coordinates
            ),
            kernel.formula,
            alpha / data.measurement_weight,
            is_final=True,
        )
    (function, draws), coef = estimator.build_functions(), estimator.coef[:1]
    targets, weights = dataset.targets.copy(), dataset.weights.copy()
    if samples.is_logistic:
        active, positions = training_set.active_indices, training_set.positions
        targets[active] = estimator.targets[positions]
        weights[active] *= (estimator.weights / samples.weights)[positions]
    else:
        function = replace(function, values=function.values * data.target_scale)
        coef = system.trend.coef + coef * data.target_scale
    trend = Trend(
        coef, additive=function, is_logistic=samples.is_logistic, error_draws=draws
    )
    targets -= trend.evaluate(dataset.X)
    return trend, replace(dataset, targets=targets, weights=weights, task="regression")


def choose_full_density_alpha(
    parameters: Parameters,
    system: KernelSystem,
    auto_range: tuple[float, float],
    rng: np.random.Generator,
) -> float:
    """Select alpha again on neighborhoods, as the metric saw only a subsample."""
    data = system.build_selection_data(counts_replicates=True)
    space = SearchSpace({}, "fixed", parameters["alpha"], auto_range)
    return float(select_hyperparameters(data, space, rng, lambda _: lambda: None)[1])


def _is_binary(dataset: Dataset) -> bool:
    return dataset.task == "multilabel" and dataset.targets.shape[1] == 1


def _collect_samples(
    parameters: Parameters,
    system: KernelSystem,
    data: SelectionData,
    indices: Index,
    is_logistic: bool,
) -> TrendSamples:
    dataset, targets = system.dataset, data.targets[indices]
    if is_logistic:
        targets = ((targets * data.target_scale + system.trend.coef + 1) / 2).clip(0, 1)
    rank = targets.shape[1] - (dataset.task == "multiclass")
    weights = system.training_set.weights[indices] / data.measurement_weight
    scatter = replicate_count = 0.0
    if data.scatter is not None and data.replicate_counts is not None:
        scatter = data.scatter[indices].sum() / data.measurement_weight
        replicate_count = (data.replicate_counts[indices] - 1).sum()
    return TrendSamples(
        np.asarray(dataset.X[system.training_set.support[indices]]),
        ColumnEncoder(**parameters["columns"]).code_counts,
        targets,
        weights.clip(1e-9, 1e6),
        is_logistic,
        dataset.task == "regression",
        rank,
        scatter,
        replicate_count,
    )


def start_host_session(
    backend: Backend, feature_count: int
) -> AbstractContextManager[Backend]:
    if backend.hardware.on_host:
        return nullcontext(backend)
    return NumpyBackend().session(_HOST_SESSION_ENTRIES, feature_count)
