"""The end of a fit: the state and the attributes that the estimator keeps."""

from typing import Any, NamedTuple

import numpy as np

from .._arrays import FLOAT64, HostArray, InputMatrix
from .._model import Model
from .._preprocessing import ColumnEncoder
from .._problems import (
    FactoredSamples,
)
from .._uncertainty import (
    CalibrationSamples,
    Posterior,
)
from ..backends import Backend
from .epochs import EpochResult
from .fit_setup import FitSetup
from .history import History
from .kernel_choice import is_precomputed
from .parameters import (
    is_among,
)
from .selection import (
    is_kernel_tuned,
)
from .state import FittedState


class FitResult(NamedTuple):
    """What a fit sets on the estimator, and the warnings to issue."""

    state: FittedState
    attributes: dict[str, Any]
    warnings: list[Warning]
    device_copy: tuple[Backend, InputMatrix] | None = None
    factored_samples: FactoredSamples | None = None


def export_state(
    setup: FitSetup, posterior: Posterior, selected_epoch: EpochResult, epoch_count: int
) -> FittedState:
    request, model = setup.request, posterior.model
    is_single_output = request.is_single_output
    X_fit, support, coef, indices = _export_samples(setup, model)
    intercept = model.trend.intercept
    return FittedState(
        X_fit,
        support,
        coef[:, 0] if is_single_output else coef,
        float(intercept[0]) if is_single_output else intercept,
        setup.hyperparameters.kernel_spec,
        request.dataset.task,
        epoch_count,
        indices,
        model.slopes,
        posterior_data=posterior.data,
        samples=collect_calibration_samples(setup, indices is not None),
        fold_parameters=_collect_fold_parameters(setup, selected_epoch),
        is_tuned=is_kernel_tuned(request.parameters),
        has_joint_trend=model.trend.is_joint,
        additive=model.trend.additive,
        error_draws=model.trend.error_draws,
        is_logistic=model.trend.is_logistic,
        polynomial=model.trend.polynomial,
        polynomial_coef=model.trend.coef[1:],
        local_expansion=selected_epoch.state.local_expansion,
        is_spherical=is_among(request.parameters["metric"], ("haversine",)),
        columns=ColumnEncoder(**columns)
        if (columns := request.parameters.get("columns"))
        else None,
    )


def collect_attributes(
    setup: FitSetup, model: Model, selected_epoch: EpochResult, history: History
) -> dict[str, Any]:
    """Return the public fitted attributes that the state does not hold."""
    problem, solution = setup.problem, selected_epoch.state
    spec = setup.hyperparameters.kernel_spec
    shape = np.shape(problem.alpha)
    attributes = setup.hyperparameters.attributes | {
        "kernel_": spec["kernel"],
        "bandwidth_": spec["bandwidth"],
        "alpha_": np.full(shape, solution.alpha) if shape else solution.alpha,
        "tol_": solution.tol,
        "dtype_": solution.choose_dtype() if model.slopes is None else FLOAT64,
        "backend_": problem.backend.name,
        "solver_": solution.info.solver,
        "batch_size_": solution.info.batch_size,
        "n_components_": solution.info.n_components,
        "learning_rate_": solution.info.learning_rate,
        "history_": history.to_columns(),
        "n_iter_": len(history.epochs),
        "converged_": solution.status == "converged",
        "rkhs_norm_": selected_epoch.metrics["rkhs_norm"],
    }
    if setup.request.parameters["early_stopping"]:
        attributes["best_epoch_"] = int(selected_epoch.metrics["epoch"])
    return attributes


def _export_samples(
    setup: FitSetup, model: Model
) -> tuple[InputMatrix, HostArray, HostArray, HostArray | None]:
    """Return ``X_fit_``, ``support_``, the coefficients and the active rows."""
    support, coef = setup.problem.support, model.coef
    if is_precomputed(setup.hyperparameters.kernel_spec["kernel"]):
        return np.empty((0, 0)), support, coef, None
    X, indices = setup.problem.export_samples(setup.request.parameters["copy_X"])
    if indices is None:
        return X, support, coef, None
    padded = np.zeros((X.shape[0], coef.shape[1]))
    padded[support] = coef
    return X, np.arange(X.shape[0]), padded, support


def collect_calibration_samples(
    setup: FitSetup, keeps_all_rows: bool
) -> CalibrationSamples:
    dataset, data = setup.request.dataset, setup.problem.system.training_set
    active = data.active_indices
    groups = None if dataset.groups is None else dataset.groups[active]
    return CalibrationSamples(
        active if keeps_all_rows else data.positions,
        data.positions,
        dataset.targets[active],
        dataset.weights[active],
        groups if groups is not None and np.ptp(groups) else None,
        setup.hyperparameters.reserved,
    )


def _collect_fold_parameters(
    setup: FitSetup, selected_epoch: EpochResult
) -> dict[str, Any]:
    """Return parameters that repeat this fit on a fold, for calibration."""
    request, spec, solution = (
        setup.request,
        setup.hyperparameters.kernel_spec,
        selected_epoch.state,
    )
    parameters = {
        **request.parameters,
        "backend": "numpy",
        "verbose": 0,
        "warm_start": False,
        "random_state": 0,
        "early_stopping": False,
        "stop_at_zero_error": False,
        "auto_tol": tuple(request.auto_tol),
        "auto_range": request.auto_range,
        "kernel_spec": None,
        "is_logistic": bool(setup.trend and setup.trend.is_logistic),
    }
    if not is_kernel_tuned(parameters) or setup.hyperparameters.reserved is not None:
        parameters |= {
            "kernel_spec": spec,
            "kernel": spec["kernel"],
            "alpha": solution.alpha,
        }
    if solution.status != "converged" and solution.info.solver != "direct":
        parameters |= {
            "tol": 0,
            "solver": setup.options.solver,
            "max_iter": setup.earlier_epoch_count
            + int(selected_epoch.metrics["epoch"]),
        }
    return parameters
