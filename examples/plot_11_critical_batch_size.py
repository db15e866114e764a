"""
The critical batch size
=======================

When a model can interpolate, one step on a batch of m samples makes about as much
progress as m steps on single samples, up to a critical batch size that the spectrum
predicts. Beyond it the number of steps stops decreasing, so larger batches waste
computation. EigenPro raises the critical size many times over, which lets it use the
parallelism of a GPU.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits

from sklearn_eigenpro import EigenProClassifier
from sklearn_eigenpro.diagnostics import kernel_spectrum
from sklearn_eigenpro.kernels import Gaussian

X, y = load_digits(return_X_y=True)
X, y, kernel = X[:1024], y[:1024], Gaussian(20.0)
spectrum = kernel_spectrum(X, kernel)
batch_sizes = 2 ** np.arange(11)

_, ax = plt.subplots(layout="constrained")
for solver, rank in (("sgd", 0), ("eigenpro", 60)):
    model = EigenProClassifier(
        kernel,
        alpha=0,
        solver=solver,
        n_components=rank,
        tol=0.05,
        max_iter=5000,
        random_state=0,
    )
    steps = [
        model.set_params(batch_size=size).fit(X, y).n_iter_ * len(X) / size
        for size in batch_sizes
    ]
    (line,) = ax.loglog(batch_sizes, steps, "o-", label=solver)
    critical_size = spectrum.critical_batch_size(rank)
    ax.axvline(
        critical_size,
        color=line.get_color(),
        linestyle=":",
        label=f"predicted: {critical_size:.0f}",
    )
ax.set(xlabel="Batch size", ylabel="Steps to a residual of 5%")
_ = ax.legend()
