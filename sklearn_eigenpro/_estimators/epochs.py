"""The epoch loop: when to stop, and which epoch to keep."""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from .._problems import Problem
from .._solvers import SolverState
from .history import EpochMetrics, History
from .parameters import Parameters

type StopReason = Literal["converged", "stalled", "max_iter", "requested"]


class EpochResult(NamedTuple):
    """The state that becomes the model, its metrics, and why the fit stopped."""

    state: SolverState
    metrics: EpochMetrics
    reason: StopReason


def run_epochs(
    states: Iterator[SolverState],
    parameters: Parameters,
    history: History,
    report_epoch: Callable[[EpochResult], bool],
) -> EpochResult:
    """Iterate until a stopping rule holds, or ``report_epoch`` returns True."""
    n_iter_no_change = (
        parameters["n_iter_no_change"] if parameters["early_stopping"] else None
    )
    best = None
    reason: StopReason = "max_iter"
    for state in states:
        metrics = history.record_epoch(state)
        latest = EpochResult(state, metrics, "requested")
        if (
            best is None
            or n_iter_no_change is None
            or _get_validation_loss(metrics) < _get_validation_loss(best.metrics)
        ):
            best = latest
        should_stop = report_epoch(latest)

        if parameters["tol"] and state.status != "running":
            reason = state.status
        elif (
            should_stop
            or (parameters.get("stop_at_zero_error") and metrics["train_error"] == 0)
            or metrics["epoch"] - best.metrics["epoch"] == n_iter_no_change
        ):
            reason = "requested"
        elif metrics["epoch"] < parameters["max_iter"]:
            continue
        break
    assert best is not None
    return EpochResult(best.state, best.metrics, reason)


def collect_fit_warnings(
    problem: Problem, selected_epoch: EpochResult, tol: float
) -> Iterator[Warning]:
    """Yield a warning for each way in which the model is not the requested one."""
    requested_alpha, used_alpha = problem.alpha, selected_epoch.state.alpha
    if (
        np.min(requested_alpha) == 0
        and problem.keeps_training_samples
        and (count := problem.system.training_set.conflict_count)
    ):
        yield UserWarning(
            f"{count} samples repeat the features of a sample with another target. "
            "With alpha=0 no function interpolates them, so the model fits the "
            "weighted mean of each such set. If y is noisy, use EigenProRegressor "
            "with alpha > 0."
        )
    if np.any(changed := used_alpha != requested_alpha):
        requested_alpha, used_alpha = (
            np.max(each * changed) for each in (requested_alpha, used_alpha)
        )
        yield ConvergenceWarning(
            f"The kernel matrix is numerically singular at alpha={requested_alpha:g}, "
            "or too nearly so to iterate on, so the model was fitted with "
            f"alpha_={used_alpha:.1g}. "
            'A rougher or narrower kernel avoids that, such as kernel="laplace".'
        )
    if selected_epoch.reason not in ("converged", "requested") and tol:
        yield ConvergenceWarning(_describe_nonconvergence(selected_epoch))


def _describe_nonconvergence(selected_epoch: EpochResult) -> str:
    """Return the residual of a fit that missed ``tol``, and what to change."""
    solver = selected_epoch.state.info.solver
    residual, tol = selected_epoch.state.residual, selected_epoch.state.tol
    reached = f"a relative residual of {residual:.2g}, above tol_={tol:.2g}"
    remedies = (
        "increase tol, or improve the conditioning with a larger alpha (in "
        "EigenProRegressor) or a rougher or narrower kernel"
    )
    if solver == "direct":
        return (
            f"The kernel matrix is numerically singular: the best fit has {reached}. "
            f"To reach it, {remedies}."
        )
    if selected_epoch.reason == "stalled":
        return f"The solver stalled at {reached}. To converge, {remedies}."
    solver_advice = "" if solver in ("block", "centers") else 'use solver="block", '
    return (
        f"The solver reached max_iter={selected_epoch.metrics['epoch']} at {reached}. "
        f"To converge, increase max_iter, {solver_advice}{remedies}."
    )


def _get_validation_loss(metrics: EpochMetrics) -> tuple[bool, float, float]:
    # An epoch that is worse than no model can still have a low validation error.
    return metrics["residual"] > 1, metrics.get("val_error", 0), metrics["val_mse"]
