"""The Nyström model: least squares on a kernel expansion over a few centers."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from .._arrays import (
    FLOAT32,
    FLOAT64,
    Array,
    HostArray,
    Index,
    InputMatrix,
    get_float_dtype,
    split_range,
)
from .._linalg import compute_loo_residuals, find_nearest
from .._model import Model
from .._operator import get_row_bytes
from .._selection import choose_centers
from .._solvers import SolverOptions, SolverState, has_many_centers, solve_nystrom
from .._uncertainty import LooPredictions, LooPredictor, Posterior, PosteriorData
from ..backends import Backend, NumpyBackend
from .checkpoint import Checkpoint
from .problem import KernelSystem, Problem

_ASSIGNED_SAMPLES_PER_CENTER, _MAX_HELD_OUT_COUNT = 10, 3000
_MIN_ASSIGNED_SAMPLES, _SIGNAL_SAMPLE_SIZE = 5000, 500


class NystromProblem(Problem):
    """Solves the normal equations of an expansion on ``n_centers`` points."""

    keeps_training_samples = False

    def __init__(
        self,
        system: KernelSystem,
        alpha: Any,
        centers: int | InputMatrix,
        start: Checkpoint | None,
        rng: np.random.Generator,
        reserved: Index | None = None,
    ) -> None:
        """``centers`` is a matrix or a count. Selection has not seen ``reserved``."""
        super().__init__(system, alpha)
        if isinstance(centers, int):
            self.support = _find_centers(system, centers, start, rng)
            self._centers = system.X[self.support].astype(get_float_dtype(system.X))
        else:
            self._centers, self.support = centers, np.full(centers.shape[0], -1)
        self.model_operator = self.operator.with_samples(self._centers)
        self._held_out = None
        if not system.projection and has_many_centers(
            self.operator, len(self.support), self.targets.shape[1]
        ):
            count = min(_MAX_HELD_OUT_COUNT, len(self.operator) // 12 + 1)
            self._held_out = (
                self._draw_positions(count)
                if reserved is None
                else np.unique(system.training_set.positions[reserved])
            )

    def export_samples(self, copy_X: bool) -> tuple[InputMatrix, Index | None]:
        return self._centers, None

    def build_model(self, state: SolverState, max_memory: int | None) -> Model:
        coef, trend = self.compute_coef(state), self.build_trend(state)
        return Model(
            self.system.kernel,
            self._centers,
            np.arange(len(coef)),
            coef,
            trend,
            max_memory,
        )

    def build_posterior_data(self, state: SolverState, model: Model) -> PosteriorData:
        """Approximate the posterior by one observation at each center."""
        system, data = self.system, self.system.training_set
        result = PosteriorData(
            state.alpha,
            0.0,
            np.ones(len(self.support)),
            data.scale,
            model.trend.intercept,
        )
        if system.dataset.task != "regression" or system.X is not system.dataset.X:
            return result  # no variances will be needed, or there are none
        entries = _ASSIGNED_SAMPLES_PER_CENTER * len(self.support) ** 2
        # An indefinite kernel has no variances, and says so when one is requested.
        with (
            NumpyBackend().session(entries, system.X.shape[1]) as host,
            suppress(np.linalg.LinAlgError),
        ):
            weights, nugget = self._assign_samples(model, host)
            result = result._replace(weights=weights, nugget=nugget)
            positions = self._draw_positions(_SIGNAL_SAMPLE_SIZE)
            if (held_out := self._held_out) is not None:
                positions = held_out[:: len(held_out) // _SIGNAL_SAMPLE_SIZE + 1]
            loo = self.get_loo_predictor(state, Posterior(model, result))(
                positions, host, True
            )
            variances = (
                loo.variances + state.alpha / data.weights[positions, None]
            ).clip(1e-16)
            squares = ((loo.residuals / data.scale) ** 2 / variances).mean(axis=0)
            squares += abs(self.backend.to_host(state.squared_norms)) / len(
                data.support
            )
            result = result._replace(
                signal_std=np.where(squares > 0, data.scale * np.sqrt(squares), 1.0)
            )
        return result

    def get_loo_predictor(
        self, state: SolverState, posterior: Posterior
    ) -> LooPredictor:
        data, X, to_host = self.system.training_set, self.system.X, self.backend.to_host

        if self._held_out is not None:
            posterior.unscorable_positions = np.setdiff1d(
                np.arange(len(data.support)), self._held_out, True
            )

        def predict_loo(
            positions: Index, host: Backend, needs_variances: bool
        ) -> LooPredictions:
            assert state.leave_out is not None
            fitted, leverages = map(to_host, state.leave_out(positions))
            leverages, residuals = (
                leverages.clip(0, 1 - 1e-9)[:, None],
                data.scale * (data.targets[positions] - fitted),
            )
            rows, variances = data.support[positions], 0 * leverages
            if needs_variances:
                for chunk in split_range(
                    len(rows), self.operator.budget["scratch"] // get_row_bytes(X)
                ):
                    variances[chunk] = posterior.compute_variances(X[rows[chunk]], host)
                # A new sample is never a center, so a center must be left out too.
                own, centers = np.nonzero(rows[:, None] == self.support)
                if len(own):
                    variances[own, 0] = posterior.compute_loo_variances(centers, host)
            return LooPredictions(
                compute_loo_residuals(residuals, 1 - leverages[:, 0]),
                variances,
                leverages,
                1 + 0 * leverages,
            )

        return predict_loo

    def _solve_from(
        self, options: SolverOptions, coef: Array | None
    ) -> Iterator[SolverState]:
        return solve_nystrom(
            self.operator,
            self.targets,
            options,
            coef,
            self._centers,
            self.system.projection,
            self._held_out,
        )

    def _assign_samples(
        self, model: Model, host: Backend
    ) -> tuple[HostArray, HostArray]:
        """Return the weight of the samples nearest to each center, and its nugget.

        The nugget is the center's variance given the closest of those samples.
        """
        data, X, size = self.system.training_set, self.system.X, len(self.support)
        positions = self._draw_positions(
            max(_ASSIGNED_SAMPLES_PER_CENTER * size, _MIN_ASSIGNED_SAMPLES)
        )
        centers = model.load_operator(
            host, FLOAT32 if model.kernel.has_cusp else FLOAT64
        )
        weights, explained = np.zeros(size), np.zeros(size)
        for chunk in split_range(
            len(positions), self.operator.budget["scratch"] // (3 * get_row_bytes(X))
        ):
            points = centers.embed_queries(X[data.support[positions[chunk]]])
            nearest, similarities = find_nearest(centers, points)
            weights += np.bincount(nearest, data.weights[positions[chunk]], size)
            np.maximum.at(
                explained,
                nearest,
                similarities**2
                / model.kernel.diagonal(points).astype(float).clip(1e-300),
            )
        weights *= len(data.support) / len(positions)
        diagonal = centers.compute_kernel_diagonal()
        # A center far from all samples is not observed at all.
        nugget = np.where(
            explained > 0, (diagonal - explained).clip(0), 1e6 * abs(diagonal)
        )
        return weights.clip(np.median(data.weights)), nugget * (self.support < 0)

    def _draw_positions(self, count: int) -> Index:
        return np.sort(
            np.random.default_rng(0).permutation(len(self.system.training_set.support))[
                :count
            ]
        )


def _find_centers(
    system: KernelSystem, count: int, start: Checkpoint | None, rng: np.random.Generator
) -> Index:
    """Return new centers, or those of a warm start if they are valid."""
    candidates = system.training_set.support
    count = min(count, len(candidates))
    if (
        start
        and len(start.support) == count
        and np.isin(start.support, candidates).all()
    ):
        return start.support
    return candidates[choose_centers(system.operator, count, rng)]
