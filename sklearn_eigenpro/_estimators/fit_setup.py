"""The start of a fit: the backend session, the hyperparameters and the problem."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from .._arrays import InputMatrix
from .._model import Trend
from .._operator import Budget
from .._preprocessing import Dataset
from .._problems import (
    Checkpoint,
    ExactProblem,
    FactoredSamples,
    IncrementalProblem,
    KernelSystem,
    LocalProblem,
    NystromProblem,
    Problem,
)
from .._selection import DEFAULT_AUTO_RANGE, choose_auto_alpha
from .._solvers import SolverState
from .._uncertainty import (
    Posterior,
    create_posterior,
)
from .backend_choice import choose_backend
from .inputs import read_centers, require_finite_samples
from .kernel_choice import KernelSpec, build_kernel, has_native_formula, is_precomputed
from .learned_metric import choose_full_density_alpha, subtract_additive_trend
from .parameters import (
    Parameters,
    is_among,
    parse_max_memory,
)
from .selection import (
    Hyperparameters,
    needs_search,
    resolve_hyperparameters,
)
from .solver_options import AutoTol, build_solver_options
from .trend_choice import build_polynomial

_SELECTION_ENTRIES = 2**23  # enough for threads, too few to wait for Numba
_UNBOUNDED_ENTRIES = 2**40


@dataclass
class FitRequest:
    """The validated parameters and data of one fit."""

    parameters: Parameters
    dataset: Dataset
    auto_tol: AutoTol
    auto_range: tuple[float, float] = DEFAULT_AUTO_RANGE
    """The bounds of ``alpha="auto"``."""
    is_single_output: bool = False
    validation: Dataset | None = None
    device_X: InputMatrix | None = None
    """The user's X, if it is on a device."""
    start: Checkpoint | None = None
    factored_samples: FactoredSamples | None = None
    """The factorization that the last fit left for a warm start."""
    kernel_spec: KernelSpec | None = None
    """A kernel to use in place of the one that the parameters describe."""
    estimator_name: str | None = None
    feature_names: Any = None
    previous_metric: dict[str, Any] | None = None
    """The metric of the model that a warm start continues from."""


class FitSetup:
    """A problem that is ready to solve. It is valid until ``cleanup`` closes."""

    def __init__(self, request: FitRequest, cleanup: ExitStack) -> None:
        self.request, parameters = request, request.parameters
        self.earlier_epoch_count = request.start.epoch_count if request.start else 0
        self._max_memory = parse_max_memory(parameters["max_memory"])
        self.options = build_solver_options(
            parameters,
            request.validation is not None,
            self.earlier_epoch_count,
            request.auto_tol,
        )
        budget = self._start_session(cleanup)
        if request.kernel_spec:
            self.hyperparameters = Hyperparameters(
                request.kernel_spec, parameters["alpha"], {}
            )
        else:
            self.hyperparameters = resolve_hyperparameters(
                parameters,
                request.dataset,
                self.X,
                budget,
                request.auto_range,
                self.options.rng,
                request.previous_metric,
            )
        self.trend: Trend | None = None
        self.problem = self._build_problem(budget)

    def build_posterior(self, state: SolverState) -> Posterior:
        model = self.problem.build_model(state, self._max_memory)
        data = self.problem.build_posterior_data(state, model)
        return create_posterior(
            replace(model, trend=self.trend) if self.trend else model,
            data._replace(feature_range=self.hyperparameters.feature_range),
        )

    def _start_session(self, cleanup: ExitStack) -> Budget:
        """Choose the backend, move X to it if that is faster, and return the budget."""
        request, parameters = self.request, self.request.parameters
        host_X = request.dataset.X
        X = host_X if request.device_X is None else request.device_X
        (n, feature_count), is_native = (
            X.shape,
            has_native_formula(parameters["kernel"]),
        )
        backend = choose_backend(
            parameters["backend"], X, n, is_native, is_fitting=True
        )
        cleanup.callback(backend.release)
        entries = max(n * n, _SELECTION_ENTRIES * needs_search(parameters))
        if parameters["solver"] == "tree":  # which needs the compiled loops at any size
            entries = _UNBOUNDED_ENTRIES
        backend = cleanup.enter_context(backend.session(entries, feature_count))
        budget = Budget.from_input(host_X, backend, self._max_memory)
        is_uploaded = is_native and not (budget.is_streaming or sparse.issparse(X))
        self.X = backend.to_device(X) if is_uploaded else host_X
        require_finite_samples(request.estimator_name, self.X, request.feature_names)
        return budget

    def _build_problem(self, budget: Budget) -> Problem:
        """Subtract any additive trend, choose alpha, and return the model variant."""
        request, options = self.request, self.options
        parameters, dataset, validation = (
            request.parameters,
            request.dataset,
            request.validation,
        )
        centers = read_centers(
            parameters["n_centers"], dataset.X, is_precomputed(parameters["kernel"])
        )
        others = [validation.X] if validation else []
        others += [] if isinstance(centers, int | None) else [centers]
        leaf_size = parameters["n_neighbors"] or np.inf
        is_local = leaf_size < len(dataset.active_indices)
        build_system = partial(
            KernelSystem.from_dataset,
            dataset=dataset,
            device_X=self.X,
            kernel=build_kernel(self.hyperparameters.kernel_spec, dataset.X),
            fit_intercept=parameters["fit_intercept"],
            budget=budget,
            other_inputs=others,
            can_center=centers is None,
            is_local=is_local,
            polynomial=build_polynomial(
                parameters, self.hyperparameters.kernel_spec["kernel"], dataset, budget
            ),
        )
        system, alpha = build_system(), self.hyperparameters.alpha
        if settings := (self.hyperparameters.kernel_spec["metric"] or {}).get("trend"):
            self.trend, residuals = subtract_additive_trend(
                parameters, system, alpha, settings["is_logistic"], is_local
            )
            system = build_system(dataset=residuals, fit_intercept=False)
            if is_local and not budget.is_streaming:  # to apply the metric only once
                system = replace(system, operator=system.operator.to_memory())
            if is_local and isinstance(parameters["alpha"], str):
                alpha = choose_full_density_alpha(
                    parameters, system, request.auto_range, options.rng
                )
        elif is_among(alpha, ("auto",)):
            spans_groups = (
                dataset.groups is not None and system.training_set.has_duplicates
            )
            data = (
                build_system(merges_groups=False) if spans_groups else system
            ).build_selection_data(counts_replicates=True)
            alpha = choose_auto_alpha(data, request.auto_range)
        if centers is not None:
            return NystromProblem(
                system,
                alpha,
                centers,
                request.start,
                options.rng,
                self.hyperparameters.reserved,
            )
        if is_local and leaf_size < len(system.operator) and not system.has_low_rank:
            return LocalProblem(system, alpha, int(leaf_size))
        if parameters["warm_start"]:
            return IncrementalProblem(system, alpha, request.factored_samples)
        return ExactProblem(system, alpha)
