"""
SGD, EigenPro and the block solver
==================================

The eigenvalues of a kernel matrix decay quickly, and the largest one limits the step
size, so SGD converges slowly along the other eigenvectors. The EigenPro preconditioner
reduces the top eigenvalues, which allows a much larger step. The block solver deflates
them entirely, and solves for each batch exactly. All three solve the same system, with
a fixed ``alpha``.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import make_friedman1

from sklearn_eigenpro import EigenProRegressor
from sklearn_eigenpro.diagnostics import kernel_spectrum
from sklearn_eigenpro.kernels import Laplace
from sklearn_eigenpro.plot import HistoryDisplay

X, y = make_friedman1(5000, noise=0.5, random_state=0)
kernel, rank = Laplace(1.5), 100
_, (spectrum_ax, residual_ax) = plt.subplots(
    1, 2, figsize=(9, 3.8), layout="constrained"
)

spectrum = kernel_spectrum(X, kernel, random_state=0)
index = np.arange(1, 401)
spectrum_ax.loglog(index, spectrum.eigenvalues[:400], label="Kernel")
spectrum_ax.loglog(index, spectrum.flattened(rank)[:400], "--", label="EigenPro kernel")
spectrum_ax.set(xlabel="Index", ylabel="Eigenvalue")
spectrum_ax.set_title(f"Top eigenvalue {spectrum.acceleration(rank):.0f} times smaller")
spectrum_ax.legend()

for solver, epochs in (("sgd", 20), ("eigenpro", 20), ("block", 10)):
    model = EigenProRegressor(
        kernel,
        alpha=0.01,
        solver=solver,
        batch_size=256,
        n_components=rank,
        tol=0,
        max_iter=epochs,
        random_state=0,
    )
    HistoryDisplay.from_estimator(
        model.fit(X, y), name=solver, ax=residual_ax, marker="."
    )
