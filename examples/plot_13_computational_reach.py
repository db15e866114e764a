"""
The computational reach of gradient descent
===========================================

The eigenvalues of a smooth kernel decay almost exponentially, whatever the number of
samples. Gradient descent needs about λ₁/λᵢ steps for the i-th eigenvector, so each one
costs many times more than the previous one: 100 times as many steps barely improve the
fit of a step function. The Laplace kernel's eigenvalues decay slowly, so it converges
faster.
"""

import matplotlib.pyplot as plt
import numpy as np

from sklearn_eigenpro import KernelInterpolator
from sklearn_eigenpro.diagnostics import kernel_spectrum
from sklearn_eigenpro.kernels import Gaussian, Laplace

X = np.linspace(-1, 1, 300)[:, None]
y = np.sign(X[:, 0])

_, (spectrum_ax, *fit_axes) = plt.subplots(
    1, 3, figsize=(11, 3.4), layout="constrained"
)
for ax, kernel in zip(fit_axes, (Gaussian(0.4), Laplace(0.4)), strict=True):
    name = type(kernel).__name__
    spectrum_ax.semilogy(
        range(1, 21), kernel_spectrum(X, kernel).eigenvalues[:20], "o-", label=name
    )
    ax.plot(X, y, "k:", label="Target")
    for steps in (30, 3000):
        model = KernelInterpolator(
            kernel,
            fit_intercept=False,
            solver="sgd",
            batch_size=len(X),
            tol=0,
            max_iter=steps,
        )
        ax.plot(X, model.fit(X, y).predict(X), label=f"{steps} steps")
    ax.set(title=f"{name} kernel", xlabel="x", ylim=(-1.4, 1.4))
    ax.legend()
spectrum_ax.set(xlabel="Index", ylabel="Eigenvalue", xticks=[1, 5, 10, 15, 20])
_ = spectrum_ax.legend()
