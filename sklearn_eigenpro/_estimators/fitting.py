"""A fit, from a validated dataset to the fitted state."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from .._preprocessing import Dataset
from .._problems import (
    Checkpoint,
    ExactProblem,
    IncrementalProblem,
)
from .._solvers import SolverState
from .._uncertainty import (
    Calibrator,
    LooPredictor,
    Posterior,
)
from ..backends import is_device_array
from .epochs import EpochResult, collect_fit_warnings, run_epochs
from .fit_result import (
    FitResult,
    collect_attributes,
    collect_calibration_samples,
    export_state,
)
from .fit_setup import FitRequest, FitSetup
from .history import History
from .kernel_choice import is_precomputed
from .progress_bar import ProgressBar
from .solver_options import AutoTol
from .state import FittedState

type EpochCallback = Callable[[Checkpoint, Callable[[], FitResult]], bool]
"""Takes the checkpoint and a function that builds its result. True stops the fit."""


def fit_dataset(
    request: FitRequest, on_epoch: EpochCallback, start_time: float
) -> FitResult:
    with ExitStack() as cleanup:
        run = _FitRun(request, cleanup, start_time)
        result = run.build_result(run.solve(on_epoch))
        X, problem = run.setup.X, run.setup.problem
        if (
            is_device_array(X)
            and problem.keeps_training_samples
            and not result.state.local_expansion
        ):
            backend = problem.backend
            result = result._replace(
                device_copy=(backend, X[backend.to_device(result.state.support)])
            )
        return result


def build_calibrator(
    state: FittedState, posterior: Posterior, predict_loo: LooPredictor | None = None
) -> Calibrator:
    refit = partial(_fit_fold, state.fold_parameters) if state.fold_parameters else None
    return Calibrator(
        posterior,
        state.calibration,
        state.task,
        state.X_fit,
        state.samples,
        refit,
        state.is_tuned,
        predict_loo,
    )


def _fit_fold(parameters: dict[str, Any], dataset: Dataset) -> Posterior:
    """Fit a fold on the host, with a state's ``fold_parameters``."""
    request = FitRequest(
        parameters,
        dataset,
        AutoTol(*parameters["auto_tol"]),
        parameters["auto_range"],
        kernel_spec=parameters["kernel_spec"],
    )
    with ExitStack() as cleanup:
        run = _FitRun(request, cleanup, perf_counter())
        return run.setup.build_posterior(run.solve(lambda *_: False).state)


class _FitRun:
    """Runs the epochs of one fit, and builds a result from any of them."""

    def __init__(
        self, request: FitRequest, cleanup: ExitStack, start_time: float
    ) -> None:
        self.setup = setup = FitSetup(request, cleanup)
        self._cleanup, self._epoch_count = cleanup, setup.earlier_epoch_count
        self._history = History(
            setup.problem,
            request.dataset,
            setup.trend,
            request.validation,
            setup.options.dtype,
            start_time,
        )

    def solve(self, on_epoch: EpochCallback) -> EpochResult:
        parameters, problem = self.setup.request.parameters, self.setup.problem
        bar = self._cleanup.enter_context(
            ProgressBar(
                self.setup.options,
                parameters["verbose"],
                problem.count_epochs(self.setup.options),
                self._can_suggest_neighbors(),
            )
        )

        def report_epoch(latest: EpochResult) -> bool:
            self._epoch_count += 1
            bar.update_epoch(latest.metrics)
            checkpoint = Checkpoint(
                problem.support, problem.compute_coef(latest.state), self._epoch_count
            )
            return on_epoch(checkpoint, partial(self.build_result, latest))

        states = problem.solve(
            replace(self.setup.options, progress_callback=bar.update_fraction),
            self.setup.request.start,
        )
        return run_epochs(states, parameters, self._history, report_epoch)

    def build_result(self, selected_epoch: EpochResult) -> FitResult:
        setup, problem, solution = self.setup, self.setup.problem, selected_epoch.state
        posterior = setup.build_posterior(solution)
        state = export_state(setup, posterior, selected_epoch, self._epoch_count)
        if not problem.keeps_training_samples or is_precomputed(
            state.kernel_spec["kernel"]
        ):
            state = self._calibrate_now(state, posterior, solution)
        return FitResult(
            state,
            collect_attributes(setup, posterior.model, selected_epoch, self._history),
            list(collect_fit_warnings(problem, selected_epoch, setup.options.tol)),
            factored_samples=problem.factored_samples,
        )

    def _can_suggest_neighbors(self) -> bool:
        """Return whether the fit takes quadratic time, and has a local counterpart."""
        problem = self.setup.problem
        return (
            type(problem) in (ExactProblem, IncrementalProblem)
            and not problem.operator.tree_dimension
            and not problem.system.trend.polynomial
            and not is_precomputed(self.setup.request.parameters["kernel"])
        )

    def _calibrate_now(
        self, state: FittedState, posterior: Posterior, solution: SolverState
    ) -> FittedState:
        """Calibrate during fit, for a model that does not keep its training inputs."""
        samples = collect_calibration_samples(self.setup, keeps_all_rows=True)
        calibrator = build_calibrator(
            replace(state, X_fit=self.setup.request.dataset.X, samples=samples),
            posterior,
            self.setup.problem.get_loo_predictor(solution, posterior),
        )
        if state.task != "regression":
            calibrator.get_link()
        elif not is_precomputed(state.kernel_spec["kernel"]):
            # An error is raised again when error bars are requested.
            with suppress(np.linalg.LinAlgError):
                calibrator.get_intervals()
                calibrator.get_signal_std()
        return replace(state, samples=None, fold_parameters=None)
