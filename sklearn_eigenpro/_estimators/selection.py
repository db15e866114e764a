"""Resolves the parameters that say "cv" or "learn" to values."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
lazy from tqdm.auto import tqdm

from .._arrays import FLOAT64, HostArray, Index, InputMatrix
from .._external_kernels import is_gaussian_process_kernel
from .._model import PolynomialBasis
from .._operator import Budget
from .._preprocessing import ColumnEncoder, Dataset
from .._problems import KernelSystem
from .._selection import (
    SearchSpace,
    build_indicator_expansion,
    compute_feature_range,
    select_hyperparameters,
    tune_composite_kernel,
)
from .._transforms import PiecewiseLinearTransform
from ..kernels import get_known_transform
from .kernel_choice import (
    CANDIDATES,
    SPLINE_CANDIDATES,
    KernelSpec,
    build_kernel,
    resolve_kernel,
)
from .learned_metric import can_fit_trend, learn_metric_with_trend, start_host_session
from .parameters import Parameters, is_among
from .trend_choice import build_polynomial, check_trend

# With more distinct samples or groups than this, some are reserved for calibration.
# With fewer, calibration repeats the selection in folds.
_MAX_UNITS_WITHOUT_RESERVE = 2000
_MAX_SPLINE_FEATURES, _MIN_SPLINE_SAMPLES = 3, 12
_RESERVED_FRACTION, _MAX_RESERVED_SAMPLES = 0.2, 3000


class Hyperparameters(NamedTuple):
    kernel_spec: KernelSpec
    alpha: Any
    """A number, an array with one per output, or "auto" if that is still open."""
    attributes: dict[str, Any]
    """The fitted attributes that describe the selection."""
    reserved: Index | None = None
    """The positions, among the active samples, of those withheld from selection."""
    feature_range: HostArray | None = None
    """With a learned metric, the minimum and maximum of each feature."""


def is_kernel_tuned(parameters: Parameters) -> bool:
    return any(
        is_among(parameters[name], ("cv", "learn"))
        for name in ("kernel", "bandwidth", "metric")
    )


def needs_search(parameters: Parameters) -> bool:
    return is_kernel_tuned(parameters) or is_among(
        parameters["alpha"], ("cv", "cv_per_output")
    )


def resolve_hyperparameters(
    parameters: Parameters,
    dataset: Dataset,
    device_X: InputMatrix,
    budget: Budget,
    auto_range: tuple[float, float],
    rng: np.random.Generator,
    previous_metric: dict[str, Any] | None = None,
) -> Hyperparameters:
    """Return the kernel and alpha, as given or as selected."""
    metric = previous_metric or parameters["metric"]
    kernel, alpha = (
        parameters["kernel"],
        _read_alpha(parameters["alpha"], dataset.targets.shape[1]),
    )
    names, spline_basis = [kernel], None
    if is_among(kernel, ("cv",)):
        spline_basis = _build_spline_basis(parameters, dataset, budget)
        names = [*CANDIDATES, *SPLINE_CANDIDATES * (spline_basis is not None)]
    specs = [
        resolve_kernel(
            {**parameters, "kernel": each}, device_X, dataset.weights, budget
        )
        for each in names
    ]
    if is_reused := isinstance(metric, dict):
        transform = {k: v for k, v in metric.items() if k not in ("trend", "columns")}
        specs = [each | {"metric": transform, "bandwidth": 1.0} for each in specs]
    elif not needs_search(parameters):
        return Hyperparameters(specs[0], alpha, {})

    scale: Any = "metric" if metric == "learn" else "fixed"
    if is_among(parameters["bandwidth"], ("cv", "learn")):
        scale = {"cv": "cv", "learn": "bandwidths"}[parameters["bandwidth"]]
    kernels = {
        each["kernel"]: build_kernel(each)
        for each in specs
        if each["bandwidth"] is not None
    }
    search_alpha: Any = alpha if isinstance(alpha, str) else float(np.median(alpha))

    def build_system(dataset: Dataset) -> KernelSystem:
        kernel = build_kernel(specs[0], dataset.X)
        return KernelSystem.from_dataset(
            dataset,
            device_X,
            kernel,
            parameters["fit_intercept"],
            budget,
            merges_groups=False,
            polynomial=build_polynomial(parameters, names[0], dataset, budget),
        )

    system = build_system(dataset)
    reserved = _reserve_samples(system) if is_kernel_tuned(parameters) else None
    if reserved is not None:
        system = build_system(dataset.exclude_samples(dataset.active_indices[reserved]))
    data = system.build_selection_data(counts_replicates=isinstance(alpha, str))
    is_learned = (
        is_reused or scale in ("metric", "bandwidths")
    ) and not sparse.issparse(dataset.X)
    data = replace(
        data,
        can_factor=parameters["solver"] in ("auto", "direct"),
        feature_range=compute_feature_range(dataset.X, dataset.active_indices, budget)
        if is_learned
        else None,
    )
    if scale == "bandwidths" and is_gaussian_process_kernel(kernel):
        with start_host_session(budget.backend, dataset.X.shape[1]) as host:
            tuned, tuned_alpha = tune_composite_kernel(
                data,
                kernel,
                None if isinstance(alpha, str) else search_alpha,
                rng,
                host,
            )
        return Hyperparameters(
            specs[0] | {"kernel": tuned},
            tuned_alpha if isinstance(alpha, str) else alpha,
            {},
            reserved,
        )
    with ExitStack() as bars:

        def start_progress(count: int) -> Callable[[], None]:
            if parameters["verbose"] in (0, "auto"):
                return lambda: None
            bars.close()
            return bars.enter_context(tqdm(desc="Selecting", total=count)).update

        def build_result(
            spec: KernelSpec, alpha: Any, attributes: dict[str, Any]
        ) -> Hyperparameters:
            if not spec["metric"]:
                return Hyperparameters(spec, alpha, attributes, reserved)
            attributes["metric_"] = spec["metric"] | {"columns": parameters["columns"]}
            return Hyperparameters(
                spec, alpha, attributes, reserved, data.feature_range
            )

        joint = None
        if parameters.get("columns") and can_fit_trend(
            parameters, system, data.measurement_weight
        ):
            if not is_reused:
                joint = learn_metric_with_trend(
                    parameters, system, data, kernels, auto_range, rng, start_progress
                )
            elif "trend" in metric:
                joint = next(iter(kernels)), transform | {"trend": metric["trend"]}, {}
        if joint:
            name, transform, cv_results = joint
            return build_result(
                specs[list(kernels).index(name)]
                | {"metric": transform, "bandwidth": 1.0},
                transform["trend"]["alpha"] * data.measurement_weight
                if isinstance(alpha, str)
                else alpha,
                {"cv_results_": cv_results} if cv_results else {},
            )

        expansion = None
        if scale == "metric" and parameters.get("columns"):
            code_counts = ColumnEncoder(**parameters["columns"]).code_counts
            expansion = (
                build_indicator_expansion(code_counts) if code_counts.any() else None
            )
        bases = spline_basis and dict.fromkeys(
            SPLINE_CANDIDATES, spline_basis(dataset.X[system.training_set.support])
        )
        space = SearchSpace(kernels, scale, search_alpha, auto_range, expansion, bases)
        best, best_alpha, cv_results = select_hyperparameters(
            data, space, rng, start_progress
        )

    spec = specs[0]
    attributes: dict[str, Any] = {"cv_results_": cv_results}
    if best.kernel is not None:
        spec = specs[list(kernels).index(best.name)] | {
            "bandwidth": best.kernel.bandwidth
        }
    if isinstance(
        learned := get_known_transform(best.kernel), PiecewiseLinearTransform
    ):
        spec = spec | {"metric": learned.to_dict()}
    elif best.importances is not None:
        attributes["feature_importances_"] = best.importances
    return build_result(
        spec, best_alpha if isinstance(alpha, str) else alpha, attributes
    )


def _build_spline_basis(
    parameters: Parameters, dataset: Dataset, budget: Budget
) -> PolynomialBasis | None:
    """Return the splines' trend, or None if ``kernel="cv"`` should omit them."""
    if (
        dataset.task != "regression"
        or dataset.X.shape[1] > _MAX_SPLINE_FEATURES
        or len(dataset.active_indices) < _MIN_SPLINE_SAMPLES
        or is_among(parameters["bandwidth"], ("learn",))
        or parameters["gamma"] is not None
    ):
        return None
    try:
        check_trend({**parameters, "kernel": SPLINE_CANDIDATES[0]})
        return build_polynomial(parameters, SPLINE_CANDIDATES[0], dataset, budget)
    except ValueError:  # the parameters or the samples do not allow a spline
        return None


def _reserve_samples(system: KernelSystem) -> Index | None:
    """Choose whole groups, or whole sets of duplicates, if there are many."""
    units = system.training_set.positions if system.groups is None else system.groups
    labels = np.unique(units, return_counts=True)[0]  # sorts, which beats hashing
    if len(labels) <= _MAX_UNITS_WITHOUT_RESERVE:
        return None
    count = min(int(_RESERVED_FRACTION * len(labels)), _MAX_RESERVED_SAMPLES)
    return np.flatnonzero(
        np.isin(units, np.random.default_rng(0).choice(labels, count, replace=False))
    )


def _read_alpha(alpha: Any, output_count: int) -> str | float | HostArray:
    if np.size(alpha) == 1:
        return alpha if isinstance(alpha, str) else float(np.ravel(alpha)[0])
    if len(alpha) != output_count:
        raise ValueError(
            f"alpha has {len(alpha)} values, but there are {output_count} outputs. "
            "Give one value, or one for each output."
        )
    return np.array(alpha, FLOAT64)
