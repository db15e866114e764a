"""The classifier: regression on -1/+1 codes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags

from .._arrays import Array, HostArray
from ..backends import CupyBackend, is_device_array, move_to_host
from .base import KernelModel
from .docs import document_estimator
from .inputs import read_queries
from .methods import HostScoreMixin, dispatch_prediction
from .solver_options import AutoTol
from .targets import ClassEncoder


@document_estimator
@dataclass(eq=False, repr=False, kw_only=True)
class EigenProClassifier(HostScoreMixin, ClassifierMixin, KernelModel):
    """Exact kernel least-squares classification: binary, multiclass or multilabel.

    Like :class:`~sklearn.linear_model.RidgeClassifier`, it regresses on -1/+1 codes:
    one column for two classes, and one per class otherwise. Its probabilities are an
    increasing function of those scores, calibrated on held-out samples.

    {parameters}

    {attributes}

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from sklearn_eigenpro import EigenProClassifier
    >>> X, y = load_digits(return_X_y=True)
    >>> model = EigenProClassifier().fit(X[::2], y[::2])
    >>> model.score(X[1::2], y[1::2]) > 0.98
    True
    """

    class_weight: dict[Any, float] | str | None = None
    stop_at_zero_error: bool = False

    # A more precise score would not change a class or a probability.
    _auto_tol = AutoTol(1e-3, uses_generalization_error=False)

    @dispatch_prediction
    def decision_function(self, X: ArrayLike) -> Array:
        """Evaluate the fitted function: a score for each class.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            The samples, or their kernel against all the training samples if ``kernel``
            is ``"precomputed"``.

        Returns
        -------
        scores : array of shape (n_samples,) or (n_samples, n_classes)
            With two classes, a positive score means ``classes_[1]``.
        """
        return self._evaluate(read_queries(self, X))

    @dispatch_prediction
    def predict(self, X: ArrayLike) -> Array:
        """Predict each sample's class, or its labels.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            As for :meth:`decision_function`.

        Returns
        -------
        y : array of shape (n_samples,) or (n_samples, n_labels)
            CuPy for CuPy samples, unless the classes are strings, which it cannot hold.
        """
        labels = self._state.label_values
        labels = self.classes_ if labels is None else labels

        def choose_labels(scores: Array) -> Array:
            if self._state.task == "multiclass":
                return scores.argmax(axis=1)
            return (scores > 0) * (len(labels) - 1)

        label_indices = self._evaluate(read_queries(self, X), choose_labels)
        if is_device_array(label_indices) and labels.dtype.kind in "biuf":
            return CupyBackend().to_device(labels)[label_indices]
        return labels[move_to_host(label_indices)]

    @dispatch_prediction
    def predict_proba(self, X: ArrayLike) -> Array:
        """Estimate the probability of each class, or of each label.

        The first call calibrates them; see :doc:`uncertainty` for its cost.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            As for :meth:`decision_function`.

        Returns
        -------
        probabilities : array of shape (n_samples, n_classes)
            In the order of ``classes_``. With ``class_weight``, they are calibrated
            for the reweighted classes.
        """
        return np.exp(self.predict_log_proba(X))

    @dispatch_prediction
    def predict_log_proba(self, X: ArrayLike) -> Array:
        """Return the logarithm of :meth:`predict_proba`, which stays finite.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            As for :meth:`decision_function`.

        Returns
        -------
        log_probabilities : array of shape (n_samples, n_classes)
            In the order of ``classes_``.
        """
        X, link = read_queries(self, X), self._calibrator.get_link()

        def apply_link(scores: Array) -> HostArray:
            logs = link.compute_log_probabilities(
                self._model.trend.estimate_targets(
                    move_to_host(scores).reshape(len(scores), -1).astype(float)
                )
            )
            logs = logs[:, 0] if self._state.label_values is None else logs[:, :, 1]
            return (logs if len(self.classes_) > 1 else 0 * logs[:, :1]).astype(
                scores.dtype
            )

        return self._evaluate(X, apply_link)

    def _create_encoder(self, y: HostArray, weights: HostArray) -> ClassEncoder:
        return ClassEncoder(y, weights, self.class_weight)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags
