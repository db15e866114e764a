"""Plots of a fit's progress and effects. They need Matplotlib, the ``plot`` extra."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted
lazy from matplotlib import dates, pyplot, ticker

from ._arrays import HostArray
from ._estimators.effects import describe_effects

__all__ = ["EffectsDisplay", "HistoryDisplay"]

_LABELS = {
    "epoch": "Epoch",
    "time": "Time (s)",
    "residual": "Relative residual",
    "rkhs_norm": "RKHS norm",
    "train_mse": "Training MSE",
    "val_mse": "Validation MSE",
    "train_error": "Training error",
    "val_error": "Validation error",
}
_ON_LOG_SCALE = {"residual", "train_mse", "val_mse"}
_MAX_BARS, _PANELS_PER_ROW = 15, 3


class HistoryDisplay:
    """Columns of an estimator's ``history_``, against epochs or time.

    Parameters
    ----------
    history : dict of ndarray
        The columns.
    name : str, default=None
        What to call the estimator in the legend.

    Attributes
    ----------
    ax_ : matplotlib.axes.Axes
        The axes drawn on.
    figure_ : matplotlib.figure.Figure
        Their figure.
    lines_ : list of matplotlib.lines.Line2D
        One line per metric.
    """

    def __init__(
        self, history: Mapping[str, HostArray], *, name: str | None = None
    ) -> None:
        self.history = history
        self.name = name

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        metrics: str | Sequence[str] = "residual",
        *,
        name: str | None = None,
        **options: Any,
    ) -> Self:
        """Plot a fitted estimator's history.

        Parameters
        ----------
        estimator : estimator
            One of this package's estimators, or a pipeline that ends in one.
        metrics : str or list of str, default="residual"
            The columns to draw.
        name : str, default=None
            What to call the estimator in the legend.
        **options
            Passed to :meth:`plot`.

        Returns
        -------
        display : HistoryDisplay
            The display, with its axes and lines.
        """
        model = estimator[-1] if hasattr(estimator, "steps") else estimator
        check_is_fitted(model)
        return cls(model.history_, name=name).plot(metrics, **options)

    def plot(
        self,
        metrics: str | Sequence[str] = "residual",
        *,
        against: str = "epoch",
        ax: Any = None,
        **line_options: Any,
    ) -> Self:
        """Draw the history.

        Parameters
        ----------
        metrics : str or list of str, default="residual"
            The columns to draw.
        against : str, default="epoch"
            The column on the horizontal axis, such as ``"time"``.
        ax : matplotlib.axes.Axes, default=None
            Where to draw; by default, on a new figure.
        **line_options
            Passed to Matplotlib's ``plot``.

        Returns
        -------
        display : HistoryDisplay
            This display.
        """
        metrics = [metrics] if isinstance(metrics, str) else list(metrics)
        if missing := {*metrics, against} - set(self.history):
            raise ValueError(
                f"The history has no {sorted(missing)}, only {list(self.history)}. "
                "Validation metrics need X_val and y_val, or early stopping."
            )
        self.ax_ = ax = ax or pyplot.subplots()[1]
        self.figure_ = ax.figure
        self.lines_ = []
        for metric in metrics:
            parts = [self.name, _LABELS[metric] if len(metrics) > 1 else None]
            options = {"label": ", ".join(filter(None, parts)) or None, **line_options}
            if len(self.history[metric]) == 1:  # a line through one point is invisible
                options.setdefault("marker", "o")
            self.lines_ += ax.plot(
                self.history[against], self.history[metric], **options
            )

        ax.set_xlabel(_LABELS[against])
        if against == "epoch":
            ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
        if len(metrics) == 1:
            ax.set_ylabel(_LABELS[metrics[0]])
        if _ON_LOG_SCALE.issuperset(metrics):
            ax.set_yscale("log")
        if ax.get_legend_handles_labels()[0]:
            ax.legend()
        return self


class EffectsDisplay:
    """The importances of a model's columns, and the additive effect of each.

    An effect is a column's term in the additive trend, in the units of the target or
    of ``decision_function``. What the kernel adds, such as interactions, is not in it.

    Parameters
    ----------
    importances : dict
        Each column's importance, by name.
    effects : dict
        For each name, the column's values or levels, and the effect at each.

    Attributes
    ----------
    axes_ : ndarray of matplotlib.axes.Axes
        The importances, followed by one panel per effect.
    figure_ : matplotlib.figure.Figure
        Their figure.
    """

    def __init__(
        self,
        importances: Mapping[str, float],
        effects: Mapping[str, tuple[HostArray, HostArray]],
    ) -> None:
        self.importances = importances
        self.effects = effects

    @classmethod
    def from_estimator(
        cls, estimator: Any, columns: int | Sequence[str] = 5, *, output: int = 0
    ) -> Self:
        """Plot a model that was fitted with ``metric="learn"``.

        Parameters
        ----------
        estimator : estimator
            One of this package's estimators, or a pipeline that ends in one.
        columns : int or list of str, default=5
            The effects to draw, or the number of most important ones.
        output : int, default=0
            The output or, with more than two classes, the index of the class.

        Returns
        -------
        display : EffectsDisplay
            The display, with its axes.
        """
        model = estimator[-1] if hasattr(estimator, "steps") else estimator
        check_is_fitted(model)
        return cls(*describe_effects(model, output)).plot(columns)

    def plot(self, columns: int | Sequence[str] = 5) -> Self:
        """Draw the importances and the effects on a new figure.

        Parameters
        ----------
        columns : int or list of str, default=5
            The effects to draw, or the number of most important ones.

        Returns
        -------
        display : EffectsDisplay
            This display.
        """
        ranked = sorted(self.importances, key=lambda name: -self.importances[name])
        if isinstance(columns, int):
            columns = [name for name in ranked if name in self.effects][:columns]
        if missing := set(columns) - set(self.effects):
            raise ValueError(
                f"columns names {sorted(missing)}, but the effects are "
                f"{list(self.effects)}."
            )
        width = min(len(columns) + 1, _PANELS_PER_ROW)
        height = len(columns) // width + 1
        self.figure_ = pyplot.figure(
            figsize=(4 * width, 3.2 * height), layout="constrained"
        )
        self.axes_ = np.array(
            [
                self.figure_.add_subplot(height, width, i + 1)
                for i in range(len(columns) + 1)
            ]
        )
        shown = ranked[:_MAX_BARS][::-1]
        self.axes_[0].barh(shown, [self.importances[name] for name in shown])
        self.axes_[0].set_xlabel("Importance")
        for ax, name in zip(self.axes_[1:], columns, strict=True):
            values, effects = self.effects[name]
            ax.set_title(name)
            if values.dtype.kind == "U":  # the most frequent levels
                order = np.argsort(effects[:_MAX_BARS])
                ax.barh(values[order], effects[order])
                ax.set_xlabel("Effect")
            else:
                ax.plot(values, effects)
                ax.set_ylabel("Effect")
            if values.dtype.kind == "M":
                locator = dates.AutoDateLocator(minticks=3, maxticks=6)
                ax.xaxis.set(
                    major_locator=locator,
                    major_formatter=dates.ConciseDateFormatter(locator),
                )
        return self
