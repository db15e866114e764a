"""The papers' MNIST experiments, at full size and with their settings.

Needs 20 GB of free memory. Losses and norms are for one-hot (0/1) targets.
"""

import numpy as np
from sklearn.callback import FitCallback
from sklearn.neighbors import KNeighborsClassifier

from sklearn_eigenpro import EigenProClassifier, EigenProRegressor, kernels
from sklearn_eigenpro.datasets import add_label_noise, bayes_risk

from . import data
from .measure import print_results, run_benchmarks

KERNELS = {
    "gaussian": kernels.Gaussian(5.0),
    "laplace": kernels.Laplace(10.0),
    "cauchy": kernels.Cauchy(40**0.5),
}
COMMON_PARAMETERS = {
    "alpha": 0,
    "fit_intercept": False,
    "dtype": "float32",
    "max_memory": "18.5GB",
    "copy_X": False,
    "random_state": 0,
}
STOCHASTIC_PARAMETERS = {
    "batch_size": 256,
    "n_components": 160,
    "subsample_size": 5000,
    "tol": 0,
}
MAX_OVERFIT_EPOCHS, MAX_SGD_EPOCHS = 30, 40


class CoefficientRecorder(FitCallback):
    """A callback that records each epoch's coefficients."""

    def __init__(self):
        self.coefs = []

    def setup(self, estimator, context): ...
    def teardown(self, estimator, context): ...
    def on_fit_task_begin(self, estimator, context): ...

    def on_fit_task_end(self, estimator, context, *, fitted_estimator=None):
        if context.task_name == "epoch":
            self.coefs.append(fitted_estimator.dual_coef_)


def encode_one_hot(labels):
    return np.eye(10)[labels]


def fit_to_zero_error(kernel, X, labels):
    """Run EigenPro to zero training error, or for MAX_OVERFIT_EPOCHS."""
    model = EigenProClassifier(
        KERNELS[kernel],
        **COMMON_PARAMETERS,
        **STOCHASTIC_PARAMETERS,
        stop_at_zero_error=True,
        max_iter=MAX_OVERFIT_EPOCHS,
    )
    return model.fit(X, labels)


def compute_one_hot_norm(model):
    """Convert the norm of a model f of -1/+1 targets to that of the 0/1 model g.

    With u the fit of a column of ones, f = 2g - u and the ten columns of g add up
    to u. So |f|² = 4|g|² + 6|u|², and u = -Σf / 8. As u is close to 1 on the training
    samples, |u|² is the sum of its coefficients.
    """
    constant_squared_norm = -model.dual_coef_.sum() / 8
    return float((model.rkhs_norm_**2 - 6 * constant_squared_norm) ** 0.5 / 2)


def run_label_noise(data_directory):
    """Tables 1 and 2, and Figs. 4 and 5. Test labels are as noisy as training ones."""
    X, y, X_test, y_test = data.load_preprocessed("mnist", data_directory)
    neighbor_indices = KNeighborsClassifier(1).fit(X, y).kneighbors(X_test)[1][:, 0]
    for noise_level in (0, 0.01, 0.1, 1):
        labels = add_label_noise(y, noise_level, random_state=0)
        test_labels = add_label_noise(y_test, noise_level, random_state=1)
        print_results(
            noise=noise_level,
            added_risk=100 * float(bayes_risk(noise_level, 10)),
            nearest_neighbor=100
            * float(np.mean(labels[neighbor_indices] != test_labels)),
        )
        for kernel in ("laplace", "gaussian"):
            models = {"overfitted": fit_to_zero_error(kernel, X, labels)}
            if noise_level < 1:
                interpolant = EigenProClassifier(
                    KERNELS[kernel], **COMMON_PARAMETERS, tol=1e-2
                )
                models["interpolated"] = interpolant.fit(X, labels)
            for kind, model in models.items():
                print_results(
                    kernel=kernel,
                    kind=kind,
                    epochs=model.n_iter_,
                    step=model.learning_rate_,
                    misclassified=round(len(X) * model.history_["train_error"][-1]),
                    test_error=f"{100 * (1 - model.score(X_test, test_labels)):.2f}",
                    norm=compute_one_hot_norm(model),
                )


def compute_epoch_errors(split, kernel, solver, epochs):
    """Return the test error after each epoch, and the step size."""
    recorder = CoefficientRecorder()
    model = EigenProRegressor(
        kernel,
        **COMMON_PARAMETERS,
        **STOCHASTIC_PARAMETERS,
        solver=solver,
        max_iter=epochs,
    )
    model.set_callbacks(recorder).fit(split.X, encode_one_hot(split.y))
    # As one model with many outputs, all epochs are scored in one pass.
    model.dual_coef_, model.intercept_ = np.hstack(recorder.coefs), 0.0
    scores = model.predict(split.X_test).reshape(-1, epochs, 10)
    is_misclassified = scores.argmax(axis=2) != split.y_test[:, None]
    return 100 * is_misclassified.mean(axis=0), model.learning_rate_


def compare_eigenpro_with_sgd(
    data_directory, talk_epochs=(("gaussian", 7), ("laplace", 4), ("cauchy", 7))
):
    """The talk's table: epochs of EigenPro and of SGD to the same test error."""
    split = data.load_preprocessed("mnist", data_directory)
    for name, epochs in talk_epochs:
        eigenpro_errors, eigenpro_step = compute_epoch_errors(
            split, KERNELS[name], "eigenpro", epochs
        )
        sgd_errors, sgd_step = compute_epoch_errors(
            split, KERNELS[name], "sgd", MAX_SGD_EPOCHS
        )
        print_results(
            kernel=name,
            eigenpro_step=eigenpro_step,
            errors=np.round(eigenpro_errors, 2).tolist(),
        )
        print_results(
            kernel=name,
            sgd_step=sgd_step,
            sgd_best_error=float(sgd_errors.min()),
            sgd_epochs_to_best=int(sgd_errors.argmin()) + 1,
            eigenpro_epochs_to_sgd_best=int(
                np.argmax(eigenpro_errors <= sgd_errors.min())
            )
            + 1,
        )


def compare_batch_sizes(data_directory):
    """The talk's table for 10,000 samples: plain SGD at about equal step counts."""
    X, y, X_test, y_test = data.load_preprocessed(
        "mnist", data_directory, n_samples=10_000
    )
    for steps, batch_sizes in ((1280, (16, 256, 10_000)), (10_240, (1, 16, 256))):
        for batch_size in batch_sizes:
            steps_per_epoch = -(-len(X) // batch_size)
            model = EigenProRegressor(
                KERNELS["gaussian"],
                **COMMON_PARAMETERS,
                solver="sgd",
                batch_size=batch_size,
                tol=0,
                max_iter=round(steps / steps_per_epoch),
            ).fit(X, encode_one_hot(y))
            scores = model.predict(X_test)
            print_results(
                batch_size=batch_size,
                steps=model.n_iter_ * steps_per_epoch,
                train_loss=10 * float(model.history_["train_mse"][-1]),
                test_loss=10 * float(np.mean((scores - encode_one_hot(y_test)) ** 2)),
                test_error=100 * float(np.mean(scores.argmax(axis=1) != y_test)),
            )


PARTS = {
    "noise": run_label_noise,
    "acceleration": compare_eigenpro_with_sgd,
    "batch_sizes": compare_batch_sizes,
}

if __name__ == "__main__":
    run_benchmarks(__doc__, PARTS)
