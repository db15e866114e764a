"""
Quick start
===========

An exact kernel ridge regression on 40,000 samples. ``KernelRidge`` would need 13 GB for
the kernel matrix alone; here that matrix is never stored.
"""

from sklearn.datasets import make_friedman1
from sklearn.model_selection import train_test_split

from sklearn_eigenpro import EigenProRegressor
from sklearn_eigenpro.plot import HistoryDisplay

X, y = make_friedman1(50_000, noise=0.5, random_state=0)
X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.2, random_state=0)

model = EigenProRegressor(random_state=0).fit(X_train, y_train)
fit_time = model.history_["time"][-1]
print(f"{model.solver_} solver: {model.n_iter_} epochs, {fit_time:.1f} s")
print(f"Test R²: {model.score(X_test, y_test):.3f}")
print(f"RKHS norm: {model.rkhs_norm_:.0f}")

# %%
# Each epoch reduces the residual by about the same factor, until it is below ``tol``.

display = HistoryDisplay.from_estimator(model, marker="o")
display.ax_.axhline(model.tol_, color="gray", linestyle="--", label="tol")
_ = display.ax_.legend()
