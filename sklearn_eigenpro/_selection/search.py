"""Searches over kernels, bandwidths, learned metrics and alpha."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import isqrt
from typing import Any, Literal, NamedTuple

import numpy as np

from .._arrays import HostArray
from .._operator import Operator
from .._transforms import FeatureExpansion, ScaleTransform
from ..kernels import (
    DistanceKernel,
    Laplace,
    Matern32,
    Matern52,
    build_kernel_with_transform,
)
from .cross_validation import (
    MAX_FULL_SIZE,
    SelectionData,
    Subsample,
    SubsampleScorer,
    draw_subsamples,
)
from .metric_learning import count_steps, draw_learning_set, learn_metric

_BANDWIDTH_FACTORS = 2.0 ** np.arange(-4, 4)
_MAX_EXTRA_FACTORS = 6  # halvings or doublings, while the best lies at an end
_ALPHAS = 10.0 ** np.r_[-12:-5, -5:1.6:0.5]
_ALPHAS_PER_OUTPUT = 10.0 ** np.r_[-12:-5, -5:4.1:0.5]  # an output may be all noise
_SPLINE_PROXIES = Laplace, Matern32, Matern52
_TIE_TOLERANCE = 1e-3

_SUBSAMPLE_COUNT = 24
_MAX_FULL_SIZE_PER_OUTPUT = 3500

type ProgressFactory = Callable[[int], Callable[[], None]]
"""Starts a progress bar of that many steps, and returns the function to advance it."""


class SearchSpace(NamedTuple):
    kernels: dict[Any, Any]
    """The distance kernels to choose among, by name, at their initial bandwidths."""
    scale: Literal["fixed", "cv", "bandwidths", "metric"]
    alpha: float | Literal["auto", "cv", "cv_per_output"]
    auto_range: tuple[float, float]
    expansion: FeatureExpansion | None = None
    bases: dict[Any, HostArray] | None = None
    """By name, the trend's terms for kernels that need more than the data has."""


class Candidate(NamedTuple):
    """A kernel with its bandwidth, or by default the operator's own kernel."""

    name: Any = None
    kernel: Any = None
    has_free_scale: bool = False
    """Whether multiples of its bandwidth are to be tried."""
    importances: HostArray | None = None

    def with_scale(self, factor: float) -> Candidate:
        return self._replace(
            kernel=build_kernel_with_transform(
                type(self.kernel), self.kernel.metric, float(factor)
            )
        )

    def build_operator(self, data: SelectionData) -> Operator:
        if self.kernel is None:
            return data.operator
        return data.kernel_operator.with_kernel(self.kernel)


class _Evaluation(NamedTuple):
    candidate: Candidate
    errors: HostArray
    """Mean squared errors, of shape (n_alphas, n_outputs)."""
    loss: float
    is_solvable: bool

    @property
    def rank(self) -> tuple[bool, float]:
        return not self.is_solvable, self.loss


def select_hyperparameters(
    data: SelectionData,
    space: SearchSpace,
    rng: np.random.Generator,
    start_progress: ProgressFactory,
) -> tuple[Candidate, Any, dict[str, HostArray]]:
    """Return the best candidate and alpha by cross-validation, and ``cv_results_``."""
    candidates = _create_candidates(data, space, rng, start_progress)
    alphas = _create_alpha_grid(data, space)
    is_per_output = space.alpha == "cv_per_output" and data.targets.shape[1] > 1
    count = sum(
        len(_BANDWIDTH_FACTORS) if each.has_free_scale else 1 for each in candidates
    )
    advance = start_progress(count)
    # A choice that rests on a single output's errors needs more samples.
    subsamples = _draw_subsamples(
        data, candidates[0], is_per_output and count == 1, rng
    )
    weights = data.operator.backend.to_host(data.operator.ridge.weights)
    total_weight = sum(weights[each.scored_indices].sum() for each in subsamples)

    def evaluate(candidate: Candidate) -> _Evaluation:
        operator = candidate.build_operator(data)
        own_data = replace(
            data, basis=(space.bases or {}).get(candidate.name, data.basis)
        )
        results = list(
            operator.backend.map(
                partial(_sum_losses, own_data, operator, alphas), subsamples
            )
        )
        errors = np.sum([errors for errors, _ in results], axis=0) / total_weight
        loss = errors.min(axis=0).mean() if is_per_output else errors.mean(axis=1).min()
        advance()
        return _Evaluation(
            candidate, errors, float(loss), all(flag for _, flag in results)
        )

    evaluations = [
        each for start in candidates for each in _search_bandwidths(start, evaluate)
    ]
    best = min(evaluations, key=lambda each: each.rank)
    errors = best.errors if is_per_output else best.errors.mean(axis=1, keepdims=True)
    # A larger alpha converges sooner, so it wins a tie.
    is_near_best = errors <= (1 + _TIE_TOLERANCE) * errors.min(axis=0)
    chosen = alphas[::-1][is_near_best[::-1].argmax(axis=0)]
    cv_results = _build_cv_results(
        evaluations, alphas, data.target_scale, len(candidates) > 1
    )
    return (best.candidate, chosen if is_per_output else float(chosen[0]), cv_results)


def _create_candidates(
    data: SelectionData,
    space: SearchSpace,
    rng: np.random.Generator,
    start_progress: ProgressFactory,
) -> list[Candidate]:
    """Return one candidate per kernel, with its metric learned if requested."""
    if space.scale in ("fixed", "cv"):
        # A polyharmonic spline's bandwidth only rescales alpha.
        is_redundant = space.alpha in (0, "cv", "cv_per_output")
        candidates = [
            Candidate(
                name,
                kernel,
                space.scale == "cv"
                and not (is_redundant and kernel.min_degree >= 0 and kernel.has_cusp),
            )
            for name, kernel in space.kernels.items()
        ]
        return candidates or [Candidate()]
    # A separate stream, so that the subsamples are those that "cv" would draw.
    seed = int(rng.spawn(1)[0].integers(2**31))
    learns_warps = space.scale == "metric"
    samples = draw_learning_set(data, learns_warps, seed, space.expansion)
    match space.alpha:
        case "auto":
            alpha_range = tuple(np.divide(space.auto_range, data.median_weight))
        case str():
            alpha_range = 0.0, np.inf
        case _:
            alpha_range = (space.alpha / data.median_weight,) * 2
    advance = start_progress(len(space.kernels) * count_steps(samples, learns_warps))
    settings = data.operator.budget, alpha_range, learns_warps, seed, advance

    def learn_candidate(name: Any, kernel: DistanceKernel) -> Candidate:
        if kernel.min_degree < 0:
            return Candidate(name, *learn_metric(samples, kernel, *settings))
        # The learner needs a positive definite kernel, of about the same smoothness.
        proxy = _SPLINE_PROXIES[kernel.min_degree if kernel.has_cusp else -1]
        learned, _, importances = learn_metric(
            samples, proxy(kernel.bandwidth), *settings
        )
        return Candidate(name, type(kernel)(learned.bandwidth), True, importances)

    return [learn_candidate(*each) for each in space.kernels.items()]


def _create_alpha_grid(data: SelectionData, space: SearchSpace) -> HostArray:
    if not isinstance(space.alpha, str):
        return np.array([space.alpha])
    diagonal = float(abs(data.operator.compute_kernel_diagonal()).mean()) or 1.0
    grid = _ALPHAS_PER_OUTPUT if space.alpha == "cv_per_output" else _ALPHAS
    grid = grid * diagonal * data.measurement_weight
    if space.alpha == "auto":
        lowest, highest = space.auto_range
        return np.append(lowest, grid[(2 * lowest < grid) & (grid <= highest)])
    return np.asarray(grid)


def _draw_subsamples(
    data: SelectionData, candidate: Candidate, is_large: bool, rng: np.random.Generator
) -> list[Subsample]:
    budget, hardware = data.operator.budget, data.operator.backend.hardware
    bytes_per_entry = int(8 * hardware.eigh_matrices)
    max_full_size = min(
        _MAX_FULL_SIZE_PER_OUTPUT, isqrt(budget.total // bytes_per_entry)
    )
    subsamples = draw_subsamples(
        data
        if data.operator.min_degree >= 0
        else replace(data, operator=candidate.build_operator(data)),
        _SUBSAMPLE_COUNT,
        rng,
        size_factor=3 if is_large else 1,
        max_full_size=max(max_full_size * is_large, MAX_FULL_SIZE),
    )
    budget.require_bytes(
        min(hardware.workers, len(subsamples))
        * bytes_per_entry
        * len(subsamples[0].indices) ** 2,
        "Selection by cross-validation",
        "Pass numbers for bandwidth and alpha",
    )
    return subsamples


def _sum_losses(
    data: SelectionData, operator: Operator, alphas: HostArray, subsample: Subsample
) -> tuple[HostArray, bool]:
    scorer = SubsampleScorer(data, operator, subsample)
    if len(alphas) == 1 and operator.positive_definite:
        return scorer.compute_losses(float(alphas[0])).sum(axis=0)[
            None
        ], scorer.is_solvable
    return np.array([losses.sum(axis=0) for losses in scorer.iter_losses(alphas)]), True


def _search_bandwidths(
    start: Candidate, evaluate: Callable[[Candidate], _Evaluation]
) -> list[_Evaluation]:
    """Evaluate a grid of multiples, and extend it while the best lies at an end."""
    factors = _BANDWIDTH_FACTORS if start.has_free_scale else [1.0]
    tried = {
        factor: evaluate(start if factor == 1 else start.with_scale(factor))
        for factor in factors
    }
    is_tunable = start.has_free_scale or start.importances is not None
    for _ in range(_MAX_EXTRA_FACTORS * is_tunable):
        best, *others = sorted(tried, key=lambda factor: tried[factor].rank)
        if not tried[best].is_solvable:  # a narrower kernel is better conditioned
            factor = min(tried) / 2
        elif (
            start.has_free_scale
            and best in (min(tried), max(tried))
            and tried[others[0]].rank > (False, 1.01 * tried[best].loss)
        ):
            factor = best / 2 if best == min(tried) else best * 2
        else:
            break
        tried[factor] = evaluate(start.with_scale(factor))
    return list(tried.values())


def _build_cv_results(
    evaluations: list[_Evaluation],
    alphas: HostArray,
    target_scale: HostArray,
    has_names: bool,
) -> dict[str, HostArray]:
    candidates = [each.candidate for each in evaluations for _ in alphas]
    errors = np.concatenate(
        [each.errors + (0 if each.is_solvable else np.inf) for each in evaluations]
    )
    with np.errstate(over="ignore", invalid="ignore"):
        errors = (errors * target_scale * target_scale).mean(axis=1)
    results = {"alpha": np.tile(alphas, len(evaluations)), "mean_squared_error": errors}
    if candidates[0].kernel and isinstance(candidates[0].kernel.metric, ScaleTransform):
        results["bandwidth"] = np.array([each.kernel.bandwidth for each in candidates])
    if has_names:
        results["kernel"] = np.array([each.name for each in candidates])
    return results
