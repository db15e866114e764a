"""The synthetic problems and the label noise of Belkin, Ma and Mandal (2018)."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr
from sklearn.utils import check_random_state, check_scalar, column_or_1d

from ._arrays import HostArray

__all__ = ["add_label_noise", "bayes_risk", "make_two_gaussians", "two_gaussians_risk"]


def make_two_gaussians(
    n_samples: int = 1000,
    *,
    separation: float = 10.0,
    n_features: int = 50,
    random_state: Any = None,
) -> tuple[HostArray, HostArray]:
    """Draw two equally likely classes that differ in their first feature alone.

    That feature is N(0, 1) for class 1 and N(separation, 1) for class -1. The others
    are uniform on [-1, 1].

    Parameters
    ----------
    n_samples : int, default=1000
        The number of samples.
    separation : float, default=10.0
        The distance between the class means. The paper's separable problem has 10,
        and its non-separable one 2.
    n_features : int, default=50
        The number of features.
    random_state : int or RandomState, default=None
        The seed.

    Returns
    -------
    X : ndarray of shape (n_samples, n_features)
        The samples.
    y : ndarray of shape (n_samples,)
        The classes, -1 or 1.

    Examples
    --------
    >>> X, y = make_two_gaussians(1000, random_state=0)
    >>> bool(((X[:, 0] < 5) == (y == 1)).all())
    True
    """
    check_scalar(n_samples, "n_samples", (int, np.integer), min_val=1)
    check_scalar(n_features, "n_features", (int, np.integer), min_val=1)
    rng = check_random_state(random_state)
    y = rng.choice([-1, 1], n_samples)
    X = rng.uniform(-1, 1, (n_samples, n_features))
    X[:, 0] = rng.normal(np.where(y == 1, 0, separation))
    return X, y


def two_gaussians_risk(separation: float) -> float:
    """Return the Bayes error rate on :func:`make_two_gaussians`.

    Examples
    --------
    >>> round(two_gaussians_risk(2), 3)
    0.159
    """
    return float(ndtr(-abs(separation) / 2))


def add_label_noise(
    y: ArrayLike, noise: float, *, random_state: Any = None
) -> HostArray:
    """Replace each label, with probability ``noise``, by one drawn from all classes.

    The new label may equal the old one, as in the paper's Proposition 1. So
    ``noise=1`` gives random labels.

    Parameters
    ----------
    y : array-like of shape (n_samples,)
        The labels, of any type. They are not changed.
    noise : float
        The probability, from 0 to 1.
    random_state : int or RandomState, default=None
        The seed.

    Returns
    -------
    noisy : ndarray of shape (n_samples,)
        The new labels.
    """
    _check_probability(noise, "noise")
    labels, rng = column_or_1d(y), check_random_state(random_state)
    redrawn = rng.random_sample(len(labels)) < noise
    return np.where(redrawn, rng.choice(np.unique(labels), len(labels)), labels)


def bayes_risk(noise: float, n_classes: int = 2, clean_risk: float = 0.0) -> float:
    """Return the Bayes error rate after :func:`add_label_noise`.

    This is the paper's Eq. 4: ``noise * (k - 1) / k + (1 - noise) * clean_risk``.

    Parameters
    ----------
    noise : float
        The probability that a label was redrawn.
    n_classes : int, default=2
        The number of classes, k.
    clean_risk : float, default=0.0
        The least error rate without the added noise.

    Returns
    -------
    risk : float
        The error rate of the best classifier, on labels that are noisy too.

    Examples
    --------
    >>> bayes_risk(0.1)
    0.05
    """
    _check_probability(noise, "noise")
    _check_probability(clean_risk, "clean_risk")
    check_scalar(n_classes, "n_classes", (int, np.integer), min_val=1)
    return noise * (n_classes - 1) / n_classes + (1 - noise) * clean_risk


def _check_probability(value: float, name: str) -> None:
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be a probability, from 0 to 1. Got {value!r}.")
