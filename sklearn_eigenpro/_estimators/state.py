"""The fitted state of an estimator."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from .._additive import AdditiveFunction
from .._arrays import HostArray, Index, InputMatrix
from .._external_kernels import PrecomputedKernel
from .._model import LocalExpansion, LocalModel, Model, PolynomialBasis, Trend
from .._preprocessing import ColumnEncoder, Task
from .._uncertainty import Calibration, CalibrationSamples, PosteriorData
from .kernel_choice import KernelSpec, build_kernel


@dataclass(frozen=True, eq=False)
class FittedState:
    """Plain values, from which the model and its posterior are built on demand."""

    X_fit: InputMatrix
    support: Index
    dual_coef: HostArray
    intercept: Any
    kernel_spec: KernelSpec
    task: Task
    epoch_count: int
    """The epochs run so far, those of earlier warm-started fits included."""
    indices: Index | None = None
    """The rows of ``X_fit`` that have coefficients, if not all do."""
    slopes: HostArray | None = None
    label_values: HostArray | None = None
    """For multilabel targets, the values that mean absent and present."""
    posterior_data: PosteriorData | None = None
    """None for a model that was saved by version 0.1."""
    samples: CalibrationSamples | None = None
    """None if the calibration was done during fit."""
    fold_parameters: dict[str, Any] | None = None
    """The estimator's parameters, for refitting on folds."""
    is_tuned: bool = False
    has_joint_trend: bool = False
    additive: AdditiveFunction | None = None
    error_draws: AdditiveFunction | None = None
    is_logistic: bool = False
    columns: ColumnEncoder | None = None
    """With a learned metric, what converts X to the features of ``X_fit``."""
    polynomial: PolynomialBasis | None = None
    polynomial_coef: Any = None
    """The coefficients of its terms after the constant."""
    is_spherical: bool = False
    """Whether X holds angles, and ``X_fit`` the unit vectors."""
    local_expansion: LocalExpansion | None = None
    calibration: Calibration = field(default_factory=Calibration)

    def build_model(
        self, max_memory: int | None, accuracy: float | None = None
    ) -> Model:
        kernel, X = build_kernel(self.kernel_spec), self.X_fit
        if isinstance(kernel, PrecomputedKernel):
            X = kernel.to_index_matrix(self.support)
        coef = self.dual_coef.reshape(len(self.support), -1)
        indices = np.arange(len(coef)) if self.indices is None else self.indices
        coef = coef if self.indices is None else coef[indices]
        create = (
            partial(LocalModel, expansion=self.local_expansion)
            if self.local_expansion
            else Model
        )
        return create(
            kernel,
            X,
            indices,
            coef,
            Trend(
                np.vstack([self.intercept, self.polynomial_coef])
                if self.polynomial
                else np.atleast_2d(self.intercept),
                self.has_joint_trend,
                self.additive,
                self.error_draws,
                bool(self.is_logistic),
                self.polynomial,
            ),
            max_memory,
            self.slopes,
            accuracy,
        )
