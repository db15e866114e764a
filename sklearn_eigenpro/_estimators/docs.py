"""The estimators' parameters and attributes, documented once."""

import inspect
import textwrap
from typing import Any

_PARAMETERS = {
    "kernel": """str, callable or kernel object
        With r the Euclidean distance and s the bandwidth: ``"laplace"``, exp(-r/s);
        ``"gaussian"`` or ``"rbf"``, exp(-r²/2s²); ``"cauchy"``; ``"matern32"``;
        ``"matern52"``; ``"inverse_multiquadric"``. The splines are ``"linear_spline"``,
        ``"thin_plate_spline"``, ``"cubic"``, ``"quintic"`` and ``"multiquadric"``.
        scikit-learn's other names keep
        their meaning, so ``"laplacian"`` uses the **L1** distance and is not the
        kernel of the EigenPro papers. ``"tanimoto"`` is for fingerprints. Also
        ``"precomputed"``, an object from
        :mod:`sklearn_eigenpro.kernels` or :mod:`sklearn.gaussian_process.kernels`,
        or a callable ``k(X, Z)`` that returns a block. ``"cv"`` chooses among the
        Laplace, both Matérn and the Gaussian kernels, and with up to three features
        also the thin-plate and cubic splines.""",
    "bandwidth": """float, array of shape (n_features,), "scale", "cv" or "learn"
        The length scale s. Infinity drops a feature. ``"scale"`` is the
        root-mean-square distance between training samples, halved for the Gaussian;
        outliers do not count. ``"cv"`` selects one number, and ``"learn"`` one per
        feature, or the hyperparameters of a scikit-learn kernel object.""",
    "metric": """"euclidean", "haversine", "learn" or dict
        ``"haversine"`` takes [latitude, longitude] in radians; see :doc:`maps`.
        ``"learn"`` takes raw columns: text, dates, missing values and numbers in any
        units. It fits an additive trend, and learns the distance for the kernel, which
        sets the bandwidth. Another model's ``metric_`` reuses what that one learned.
        See :doc:`data_frames`.""",
    "gamma": """float, "scale" or "auto"
        scikit-learn's spelling of the bandwidth: 1/(2s²), or 1/s for
        ``"laplacian"``. The strings mean what they do for ``SVC``. For ``"poly"``,
        ``"sigmoid"`` and ``"chi2"``, None means 1 / n_features.""",
    "degree": """float
        The degree of ``"poly"``.""",
    "coef0": """float
        The constant term of ``"poly"`` and ``"sigmoid"``.""",
    "kernel_params": """dict
        Keyword arguments for a callable kernel.""",
    "alpha": """float, array of shape (n_outputs,), "auto", "cv" or "cv_per_output"
        The ridge, as in ``KernelRidge``: it is not multiplied by the number of samples.
        0 interpolates. ``"auto"`` is 0.01, unless a larger value has a significantly
        lower leave-one-out error. ``"cv"`` searches smaller values too, and
        ``"cv_per_output"`` selects one for each output.""",
    "fit_intercept": """bool
        Whether to fit a constant: the targets' weighted mean or, with a kernel such as
        ``"linear"`` that cannot represent a constant, the best one, as in Ridge.""",
    "trend": """"auto", "constant", "linear" or "quadratic"
        A polynomial of the features that is fitted together with the kernel, without
        a penalty, as in universal kriging. ``"auto"`` is the lowest that a spline
        needs, and for other kernels the intercept of ``fit_intercept``.""",
    "solver": """str
        ``"direct"`` factors the whole matrix. ``"block"`` is EigenPro with exact
        steps on neighborhoods, and the fastest on large data. ``"tree"`` takes nearly
        linear time, with a Euclidean kernel of up to three features. ``"auto"`` picks
        among the three, unless another parameter asks for epochs or a step.
        ``"eigenpro"`` and ``"sgd"`` are the papers' stochastic methods;
        ``"nesterov"``, ``"richardson"`` and ``"chebyshev"`` use the full gradient.""",
    "tol": """float or "auto"
        The bound on the system's relative residual, for the worst output, as float64
        evaluates it. A few huge targets, or samples of little weight, do not loosen it.
        ``"auto"`` is 1e-3 (1e-6 for the interpolator), or less where the solver's error
        would otherwise be visible beside a regression model's error. 0 runs exactly
        ``max_iter`` epochs, with no warning.""",
    "max_iter": """int
        The maximum number of epochs.""",
    "batch_size": """int or "auto"
        The maximum batch size of ``"block"``, ``"eigenpro"`` or ``"sgd"``.""",
    "n_components": """int or "auto"
        The preconditioner's rank. 0 turns it off.""",
    "subsample_size": """int or "auto"
        The samples that the preconditioner is built from. For ``"block"`` this and
        ``n_components`` are one number, and the smaller counts.""",
    "learning_rate": """float or "auto"
        The step η in ``a[batch] += η * residual[batch]``, for a kernel with a unit
        diagonal. It is halved if an epoch diverges. ``"block"`` has no step.""",
    "condition_number": """float or "auto"
        The momentum methods' guess of the condition number; a wrong one still
        converges. ``"auto"`` is ``(max_iter / 5) ** 2``, or less
        where the ridge implies that.""",
    "early_stopping": """bool
        Whether to keep the epoch that does best on validation samples, and stop once
        later ones do not beat it.""",
    "validation_fraction": """float
        The fraction of samples held out for early stopping, without ``X_val``.""",
    "n_iter_no_change": """int
        The epochs without a better validation loss after which to stop early.""",
    "warm_start": """bool
        Whether to start from the last fit's coefficients, or from the last finished
        epoch of an interrupted one. The result still solves the new problem. A direct
        solve extends its factorization if samples were appended.""",
    "n_neighbors": """int
        Fit a local model in linear time, in place of the exact one: each of four random
        partitions has leaves of about this many samples, which are solved exactly and
        blended. 1000 is a good start; see :doc:`large_data`.""",
    "n_centers": """int or array of shape (n_centers, n_features)
        Fit the least-squares model on this many training samples, or on these points,
        in place of the exact one. Epochs and predictions then cost in proportion to
        the centers, and ``tol`` bounds the relative error of the fitted values.""",
    "backend": """"auto", "numpy", "cupy" or a backends.Backend object
        Where the arithmetic runs. ``"auto"`` takes a GPU where one works and the
        problem is large enough.""",
    "dtype": """"auto", "float32" or "float64"
        The precision of the kernel. ``"auto"`` uses float32 for as long as checks in
        float64 confirm its accuracy.""",
    "max_memory": """int or str
        The working memory on top of the data and the model, in bytes or as in
        ``"8GB"``. ``"auto"`` is most of a GPU's free memory. On the CPU it is 2 GiB,
        and grows to half of the free memory where that is needed, or much faster.""",
    "copy_X": """bool
        False lets ``X_fit_`` be the caller's array or memory map, which must then
        stay unchanged. ``predict`` raises if it notices a change.""",
    "verbose": """int or "auto"
        1 shows a progress bar with the residual and the time left, and 0 never does.
        ``"auto"`` shows it in a terminal or a notebook, if the fit should take more
        than a minute.""",
    "random_state": """int or RandomState
        Seeds the subsamples and batches. Fits with other seeds agree to ``tol``.""",
    "class_weight": """dict or "balanced"
        Multiplies the sample weights of each class. Weights act through the ridge, so
        ``alpha="auto"`` then starts near 1, as a tiny alpha cancels the weights.""",
    "stop_at_zero_error": """bool
        Whether to stop after the first epoch with no training error, which gives the
        "overfitted" classifier of Belkin, Ma and Mandal (2018).""",
}

_RESEARCH_PARAMETERS = (
    "solver",
    "batch_size",
    "n_components",
    "subsample_size",
    "learning_rate",
    "condition_number",
    "stop_at_zero_error",
)
_ATTRIBUTES = """\
dual_coef_ : ndarray of shape (n_support,) or (n_support, n_outputs)
    The model is ``k(X, X_fit_) @ dual_coef_ + intercept_``, plus the rest of its trend.
X_fit_ : {ndarray, sparse array} of shape (n_support, n_features)
    The distinct training samples of positive weight, or the centers. All of ``X`` if
    ``copy_X`` is False, and empty for a precomputed kernel.
support_ : ndarray of shape (n_support,)
    Their indices in ``X``; -1 for centers that were given as points.
intercept_ : float or ndarray of shape (n_outputs,)
    The constant term, or 0.
kernel_ : str, callable or kernel object
    The kernel used.
bandwidth_ : float, ndarray of shape (n_features,) or None
    The bandwidth used, for kernels that have one. It is 1 with a learned metric.
metric_ : dict
    With a learned metric, the encoding of the columns and the transform. Feature j
    becomes ``np.interp(x, knots[j], values[j])``, and the samples are then multiplied
    by ``mixing`` if that is present. With ``expansion``, the features are the numeric
    columns, followed by additive effects and by indicators of levels.
feature_importances_ : ndarray of shape (n_features,)
    With a learned metric, each column's fraction of the permutation importance. With
    ``bandwidth="learn"``, its fraction of the spread of the scaled samples.
tol_ : float
    The relative residual that the solver aimed at.
alpha_ : float or ndarray of shape (n_outputs,)
    The ridge used. It exceeds a numeric ``alpha`` only with a warning.
solver_, backend_ : str
    The solver and the backend that were used.
dtype_ : numpy.dtype
    The precision of predictions. With ``dtype="auto"``, up to 256 float64 samples are
    always predicted in float64.
batch_size_, n_components_ : int
    The sizes used.
learning_rate_ : float
    The last step size; 1 for solvers whose steps are exact.
n_iter_ : int
    The epochs run.
converged_ : bool
    Whether the model meets ``tol``.
rkhs_norm_ : float
    ``sqrt(trace(dual_coef_.T @ K @ dual_coef_))``, which for a spline is its seminorm.
    For ``n_neighbors``, see :doc:`large_data`.
history_ : dict of ndarray
    One row per epoch, ready for ``pandas.DataFrame``: ``epoch``, ``time``,
    ``residual``, ``rkhs_norm``, ``train_mse`` and, with validation data,
    ``val_mse``. The classifier adds ``train_error`` and ``val_error``. Training
    metrics are weighted means over all samples.
cv_results_ : dict of ndarray
    The candidates and their losses, if anything was selected.
n_features_in_ : int
    The number of features seen in ``fit``.
feature_names_in_ : ndarray of shape (n_features,)
    Their names, if ``X`` had string column names."""

_REGRESSOR_ATTRIBUTES = """\
signal_variance_ : float or ndarray of shape (n_outputs,)
    The maximum-likelihood factor of the kernel, as a Gaussian process's covariance."""
_ATTRIBUTES_BY_PARAMETER = {
    "early_stopping": """\
best_epoch_ : int
    With early stopping, the epoch that was kept, counted from 1.""",
    "class_weight": """\
classes_ : ndarray of shape (n_classes,)
    The classes, or the column indices of a multilabel ``y``.""",
}


def document_estimator[Estimator: type[Any]](estimator: Estimator) -> Estimator:
    """Fill in the docstring, and give the class the path that pickles record."""
    signature = inspect.signature(estimator).parameters
    everyday = ["Parameters", "----------"]
    research = ["", "Other Parameters", "----------------"]
    for name, parameter in signature.items():
        parameters = research if name in _RESEARCH_PARAMETERS else everyday
        kind, _, text = _PARAMETERS[name].partition("\n")
        parameters.append(f"{name} : {kind}, default={parameter.default!r}")
        parameters.append(textwrap.indent(textwrap.dedent(text), "    "))
    attributes = ["Attributes", "----------", _ATTRIBUTES]
    if "class_weight" not in signature:
        attributes.append(_REGRESSOR_ATTRIBUTES)
    attributes += [v for k, v in _ATTRIBUTES_BY_PARAMETER.items() if k in signature]
    estimator.__doc__ = inspect.cleandoc(estimator.__doc__ or "").format(
        parameters="\n".join(everyday + research), attributes="\n".join(attributes)
    )
    estimator.__module__ = "sklearn_eigenpro"
    return estimator
