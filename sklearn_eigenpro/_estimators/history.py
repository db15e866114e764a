"""The metrics that ``history_`` records for each epoch."""

from time import perf_counter

import numpy as np

from .._arrays import FLOAT64, Array, DType, HostArray, select_rows
from .._model import Trend
from .._preprocessing import Dataset
from .._problems import Problem
from .._solvers import SolverState
from ..backends import Backend

type EpochMetrics = dict[str, float]


class Scorer:
    """Weighted losses on one set of samples, computed on the backend."""

    def __init__(self, prefix: str, dataset: Dataset, backend: Backend) -> None:
        active = dataset.active_indices
        self._prefix, self._task, weights = (
            prefix,
            dataset.task,
            dataset.weights[active],
        )
        self._targets = backend.to_device(select_rows(dataset.targets, active))
        self._fractions = backend.to_device(weights / weights.sum())

    def __call__(self, predictions: Array) -> EpochMetrics:
        squares = self._fractions @ (predictions - self._targets) ** 2
        metrics = {f"{self._prefix}_mse": float(squares.mean())}
        if self._task != "regression":
            is_wrong = (
                self._decide_classes(predictions) != self._decide_classes(self._targets)
            ).any(axis=1)
            metrics[f"{self._prefix}_error"] = float((self._fractions * is_wrong).sum())
        return metrics

    def _decide_classes(self, scores: Array) -> Array:
        return (
            scores.argmax(axis=1)[:, None] if self._task == "multiclass" else scores > 0
        )


class History:
    """The metrics of each epoch, in the units of the user's targets."""

    def __init__(
        self,
        problem: Problem,
        dataset: Dataset,
        trend: Trend | None,
        validation: Dataset | None,
        dtype: DType | None,
        start_time: float,
    ) -> None:
        """``trend`` was subtracted from ``dataset`` to give the problem, if at all."""
        self._trend = trend
        data, operator = problem.system.training_set, problem.operator
        self.epochs: list[EpochMetrics] = []
        self._backend = backend = operator.backend
        self._host_scale = data.scale
        self._scale = backend.to_device(data.scale)
        self._positions = (
            backend.to_device(data.positions) if data.has_duplicates else slice(None)
        )
        self._problem, self._start_time = problem, start_time
        self._train = Scorer("train", dataset, backend)
        train_trend = trend or problem.system.trend
        offsets = train_trend.evaluate(problem.system.X)
        self._train_offsets = backend.to_device(
            offsets[dataset.active_indices] if len(offsets) > 1 else offsets
        )
        self._validation = validation and (
            Scorer("val", validation, backend),
            validation.X,
        )
        # Unless the user chose float32, validation is in float64.
        self._dtype = dtype or FLOAT64

    def record_epoch(self, state: SolverState) -> EpochMetrics:
        """Append the epoch's metrics, and return them."""
        # An indefinite kernel has no norm; its aᵀKa may be negative.
        norms = np.sqrt(self._backend.to_host(state.squared_norms).clip(0))
        with np.errstate(over="ignore"):
            losses = self._train(
                self._denormalize(state.fitted[self._positions], self._train_offsets)
            )
            if self._validation:
                score, X = self._validation
                values = self._problem.evaluate_expansion(X, state, self._dtype)
                trend = self._trend or self._problem.build_trend(state)
                losses |= score(
                    self._denormalize(
                        values, self._backend.to_device(trend.evaluate(X))
                    )
                )
        metrics = {
            "epoch": len(self.epochs) + 1,
            "time": perf_counter() - self._start_time,
            "residual": state.residual,
            "rkhs_norm": float(np.hypot.reduce(norms * self._host_scale)),
            **losses,
        }
        self.epochs.append(metrics)
        return metrics

    def to_columns(self) -> dict[str, HostArray]:
        """Return an array for each metric, as ``history_`` holds them."""
        return {
            name: np.array([metrics[name] for metrics in self.epochs])
            for name in self.epochs[0]
        }

    def _denormalize(self, values: Array, offsets: Array) -> Array:
        values = values * self._scale + offsets
        return self._trend.estimate_targets(values) if self._trend else values
