"""What the three estimators share: parameters, fit, evaluation and pickling."""

import warnings
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, fields, replace
from os.path import dirname
from time import perf_counter
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn import callback, get_config
from sklearn.utils import Tags, check_array

from .._arrays import HostArray
from .._operator import Budget
from .._preprocessing import (
    ColumnEncoder,
    check_angle_names,
    convert_to_unit_vectors,
    label_near_duplicates,
    split_validation,
)
from .._problems import Checkpoint
from .._selection import scale_auto_range
from .._solvers import require_memory_for_outputs
from ..backends import Backend, NumpyBackend, is_device_array, move_to_host
from .callbacks import Callbacks
from .fit_result import FitResult
from .fit_setup import FitRequest
from .fitted import FittedEstimator
from .fitting import fit_dataset
from .inputs import read_groups, read_raw_columns, read_samples, read_weights
from .kernel_choice import get_min_degree, is_precomputed
from .kernel_validation import check_kernel_parameters
from .methods import use_device_of
from .parameters import (
    check_parameters,
    draw_seed,
    is_among,
    is_metric_learned,
    parse_max_memory,
)
from .solver_options import AutoTol
from .targets import TargetEncoder
from .trend_choice import check_trend

# Warnings point at the caller of fit, beyond scikit-learn's wrapper of it.
_INTERNAL_DIRECTORIES = dirname(__file__), dirname(callback.__file__)


@dataclass(eq=False, repr=False)
class KernelModel(callback.CallbackSupportMixin, FittedEstimator):
    """A model k(X, X_fit_) @ dual_coef_ + intercept_, fitted by least squares."""

    kernel: Any = "laplace"
    _: KW_ONLY
    bandwidth: ArrayLike | str = "scale"
    metric: str | dict[str, Any] = "euclidean"
    gamma: float | str | None = None
    degree: float = 3
    coef0: float = 1
    kernel_params: dict[str, Any] | None = None
    alpha: ArrayLike | str = "auto"
    fit_intercept: bool = True
    trend: str = "auto"
    solver: str = "auto"
    tol: float | str = "auto"
    max_iter: int = 100
    batch_size: int | str = "auto"
    n_components: int | str = "auto"
    subsample_size: int | str = "auto"
    learning_rate: float | str = "auto"
    condition_number: float | str = "auto"
    early_stopping: bool = False
    validation_fraction: float = 0.1
    n_iter_no_change: int = 3
    warm_start: bool = False
    n_neighbors: int | None = None
    n_centers: int | ArrayLike | None = None
    backend: str | Backend = "auto"
    dtype: Any = "auto"
    max_memory: int | str = "auto"
    copy_X: bool = True
    verbose: int | str = "auto"
    random_state: int | np.random.RandomState | None = None

    _auto_tol = AutoTol(1e-3)
    _follows_kernel_ridge = True
    # As for scikit-learn's splitters, a search passes its groups on by default.
    __metadata_request__fit: ClassVar[dict[str, Any]] = {"groups": True}

    @callback.with_callbacks
    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
        X_val: ArrayLike | None = None,
        y_val: ArrayLike | None = None,
        **params: Any,
    ) -> Self:
        """Fit the model. If that fails or is interrupted, any earlier model stays.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            The training samples, or their square kernel matrix if ``kernel`` is
            ``"precomputed"``. A CuPy array stays on its device.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            The targets.
        sample_weight : array-like of shape (n_samples,), default=None
            A weight acts like that many copies of its sample.
        groups : array-like of shape (n_samples,), default=None
            A label for each sample, such as its subject, survey line or time block.
            Selection, early stopping and calibration then leave out whole groups, as
            is right for predicting new groups. A single label counts as None.
        X_val : {array-like, sparse matrix} of shape (n_val, n_features), default=None
            Samples to score after each epoch, for ``history_`` and early stopping.
        y_val : array-like of shape (n_val,) or (n_val, n_outputs), default=None
            Their targets.
        **params : dict
            Metadata to route to callbacks, if metadata routing is enabled.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        start_time = perf_counter()
        if params and not get_config()["enable_metadata_routing"]:
            raise TypeError(
                f"fit() got the unexpected keyword arguments {sorted(params)}. To "
                "route them to callbacks, call "
                "sklearn.set_config(enable_metadata_routing=True)."
            )
        metadata = {
            "sample_weight": sample_weight,
            "groups": groups,
            "X_val": X_val,
            "y_val": y_val,
        }
        callbacks = Callbacks(self, X, y, metadata | params)
        # Fitted on a copy, so that the earlier model predicts until this one is
        # complete.
        draft = self._copy_parameters()
        previous_metric = None
        if (
            self.warm_start
            and is_among(self.metric, ("learn",))
            and "columns" in getattr(self, "metric_", {})
        ):
            previous_metric = self.metric_
        request, encoder = draft._read_request(X, y, previous_metric, **metadata)
        if self.warm_start:
            request.start = self._get_checkpoint()
            request.factored_samples = getattr(self, "_cache", {}).get(
                "factored_samples"
            )

        def build_attributes(result: FitResult) -> dict[str, Any]:
            fitted = object.__new__(type(self))
            fitted.__dict__ = vars(draft) | encoder.attributes
            state = replace(result.state, label_values=encoder.label_values)
            fitted._set_fitted_attributes(result._replace(state=state))
            return fitted.__dict__

        def on_epoch(
            checkpoint: Checkpoint, build_result: Callable[[], FitResult]
        ) -> bool:
            self._checkpoint = checkpoint
            return callbacks.report_epoch(lambda: build_attributes(build_result()))

        with use_device_of(X):
            result = fit_dataset(request, on_epoch, start_time)
            attributes = build_attributes(result)
        self.__dict__ = attributes
        callbacks.report_end()
        for warning in result.warnings:
            warnings.warn(warning, skip_file_prefixes=_INTERNAL_DIRECTORIES)
        return self

    def _copy_parameters(self) -> Self:
        copy = object.__new__(type(self))
        copy.__dict__ = {
            k: v
            for k, v in vars(self).items()
            if not k.endswith("_") and k != "_checkpoint"
        }
        return copy

    def _read_request(
        self,
        X: Any,
        y: Any,
        previous_metric: dict[str, Any] | None,
        sample_weight: Any,
        groups: Any,
        X_val: Any,
        y_val: Any,
    ) -> tuple[FitRequest, TargetEncoder]:
        """Validate the parameters and the data."""
        parameters = {each.name: getattr(self, each.name) for each in fields(self)}
        check_parameters(parameters)
        check_kernel_parameters(parameters, self._follows_kernel_ridge)
        check_trend(parameters)
        if (X_val is None) != (y_val is None):
            raise ValueError(
                f"Got {'y_val' if X_val is None else 'X_val'} alone. X_val and y_val "
                "go together: pass both or neither."
            )
        columns = self._create_column_encoder(
            X, sample_weight, previous_metric or self.metric
        )
        parameters["columns"] = columns and columns.to_dict()
        is_spherical = is_among(self.metric, ("haversine",))
        is_unchanged = not is_spherical and (columns is None or columns.is_identity)
        device_X = X if is_device_array(X) and is_unchanged else None
        X, y = read_samples(self, X, y, True, columns)
        if is_spherical:
            check_angle_names(getattr(self, "feature_names_in_", []))
            X = convert_to_unit_vectors(X)
            if np.ndim(parameters["n_centers"]):
                parameters["n_centers"] = convert_to_unit_vectors(
                    check_array(move_to_host(self.n_centers))
                )
        weights = read_weights(sample_weight, X.shape[0])
        encoder = self._create_encoder(y, weights)
        if encoder.output_count > 1:
            host = Budget.from_input(
                X, NumpyBackend(), parse_max_memory(self.max_memory)
            )
            require_memory_for_outputs(host, len(y), encoder.output_count)
        dataset, validation = (
            encoder.build_dataset(X, y, weights, read_groups(groups, len(y))),
            None,
        )
        if X_val is not None:
            X_val, y_val = read_samples(self, X_val, y_val, False, columns)
            X_val = convert_to_unit_vectors(X_val) if is_spherical else X_val
            validation = encoder.build_dataset(X_val, y_val, np.ones(len(y_val)), None)
        elif self.early_stopping:
            active = dataset.active_indices
            units = (
                label_near_duplicates(X, active)
                if dataset.groups is None
                else dataset.groups[active]
            )
            dataset, validation = split_validation(
                dataset, units, self.validation_fraction, draw_seed(self.random_state)
            )
        request = FitRequest(
            parameters,
            dataset,
            self._auto_tol,
            scale_auto_range(encoder.auto_range, dataset.weights),
            encoder.is_single_output,
            validation,
            device_X,
            estimator_name=type(self).__name__,
            feature_names=getattr(self, "feature_names_in_", None),
            previous_metric=previous_metric,
        )
        return request, encoder

    def _create_column_encoder(
        self, X: Any, sample_weight: Any, metric: str | dict[str, Any]
    ) -> ColumnEncoder | None:
        """Return the encoder that goes with a learned metric, new or reused."""
        if not is_metric_learned(metric):
            return None
        if sparse.issparse(X):
            raise ValueError(
                'metric="learn" and bandwidth="learn" require dense X, but X is '
                'sparse. Use bandwidth="cv".'
            )
        X = read_raw_columns(self, X, reset=True)
        names = list(getattr(self, "feature_names_in_", []))
        if isinstance(metric, str):
            active = np.flatnonzero(read_weights(sample_weight, X.shape[0]))
            return ColumnEncoder.from_samples(X, active, names)
        columns = ColumnEncoder(**metric["columns"])
        if len(columns.kinds) != X.shape[1] or (
            names and columns.names and names != columns.names
        ):
            raise ValueError(
                "The metric was learned on the columns "
                f"{columns.names or len(columns.kinds)}, but X has "
                f'{names or X.shape[1]}. Pass those columns, or use metric="learn" and '
                "warm_start=False."
            )
        return columns

    @abstractmethod
    def _create_encoder(self, y: HostArray, weights: HostArray) -> TargetEncoder:
        """Return what converts targets like ``y`` to columns to regress on."""

    def _get_checkpoint(self) -> Checkpoint | None:
        """Return the progress of an interrupted fit, or else the fitted model."""
        if hasattr(self, "_checkpoint"):
            return self._checkpoint
        if not self.__sklearn_is_fitted__():
            return None
        coef = self.dual_coef_.reshape(len(self.support_), -1)
        return Checkpoint(self.support_, coef, self._state.epoch_count)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = (
            is_among(self.metric, ("euclidean",))
            and is_among(self.trend, ("auto",))
            and get_min_degree(self.kernel) < 0
        )
        tags.input_tags.allow_nan = tags.input_tags.string = is_metric_learned(
            self.metric
        )
        tags.input_tags.pairwise = is_precomputed(self.kernel)
        return tags
