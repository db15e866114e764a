"""
Interpolation generalizes
=========================

Fig. 1 of Belkin, Ma and Mandal (2018), on scikit-learn's digits. EigenPro drives the
training loss toward zero, yet the validation loss does not increase: it converges to
that of the exact interpolant, computed by the direct solver. Early stopping would gain
little.
"""

import matplotlib.pyplot as plt
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from sklearn_eigenpro import EigenProClassifier
from sklearn_eigenpro.plot import HistoryDisplay

X, y = load_digits(return_X_y=True)
X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.5, random_state=0)

_, axes = plt.subplots(
    2, 2, figsize=(9, 6), sharex=True, sharey="row", layout="constrained"
)
for column, kernel in zip(axes.T, ("gaussian", "laplace"), strict=True):
    model = EigenProClassifier(kernel, alpha=0, fit_intercept=False, random_state=0)
    model.set_params(solver="direct").fit(X_train, y_train, X_val=X_test, y_val=y_test)
    direct_history = model.history_
    model.set_params(solver="eigenpro", tol=0, max_iter=25)
    model.fit(X_train, y_train, X_val=X_test, y_val=y_test)
    for ax, loss in zip(column, ("mse", "error"), strict=True):
        ax.axhline(
            direct_history[f"val_{loss}"][0],
            color="black",
            linestyle="--",
            label="Interpolant, validation",
        )
        HistoryDisplay.from_estimator(model, [f"train_{loss}", f"val_{loss}"], ax=ax)
    column[0].set(title=f"{kernel.title()} kernel", xlabel="")
axes[0, 0].set_ylabel("Mean squared error")
_ = axes[1, 0].set_ylabel("Classification error")
