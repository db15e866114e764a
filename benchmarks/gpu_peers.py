"""Baseline GPU solvers. They expect X centered and divided by the bandwidth."""

import time
from functools import cache

import numpy as np

TOL = 1e-3


def compute_kernel_block(xp, kernel_name, X, squared_norms, rows, columns=slice(None)):
    """Return some rows of the Laplace or Gaussian kernel, exact on the diagonal."""
    products, norm_pair = (
        X[rows] @ X[columns].T,
        (squared_norms[rows][:, None], squared_norms[columns]),
    )
    block = _make_profile(xp, kernel_name)(products, *norm_pair)
    if isinstance(columns, slice):
        block[xp.arange(len(rows)), rows] = 1
    return block


@cache
def _make_profile(xp, kernel_name):
    def evaluate_laplace(products, x_norms, z_norms):
        return xp.exp(-xp.sqrt(xp.maximum(x_norms + z_norms - 2 * products, 0)))

    def evaluate_gaussian(products, x_norms, z_norms):
        return xp.exp(products - (x_norms + z_norms) / 2)

    fuse = getattr(xp, "fuse", lambda function: function)
    return fuse(evaluate_laplace if kernel_name == "laplace" else evaluate_gaussian)


def compute_true_residual(xp, kernel_name, X, y, coef, alpha):
    """Return the worst output's relative residual in float64, on 5,000 samples."""
    X, y, coef = (xp.asarray(array).astype(float) for array in (X, y, coef))
    subsample = xp.asarray(np.random.default_rng(0).permutation(len(X))[:5000])
    residual, squared_norms = y - alpha * coef, xp.einsum("ij,ij->i", X, X)
    for rows in xp.array_split(subsample, len(subsample) * len(X) // 10**8 + 1):
        residual[rows] -= (
            compute_kernel_block(xp, kernel_name, X, squared_norms, rows) @ coef
        )
    squared_residuals = (residual[subsample] ** 2).sum(axis=0) / (
        y[subsample] ** 2
    ).sum(axis=0)
    return float(squared_residuals.max()) ** 0.5


def solve_dense_cholesky(backend, kernel_name, X, y, alpha):
    xp = backend.xp
    X, y = xp.asarray(X), xp.asarray(y, np.float32)
    matrix, squared_norms = xp.empty((len(X), len(X)), np.float32), (X * X).sum(axis=1)
    for start in range(0, len(X), 4096):
        rows = xp.arange(start, min(start + 4096, len(X)))
        block = compute_kernel_block(xp, kernel_name, X, squared_norms, rows)
        block[rows - start, rows] += alpha
        matrix[start : start + 4096] = block
    lower = backend.cholesky(matrix)
    return backend.solve_triangular(lower, backend.solve_triangular(lower, y), True)


def solve_plain_eigenpro(backend, kernel_name, X, y, alpha, timeout=8, rank=160):
    """Run the papers' loop until its running residual meets TOL, or until timeout."""
    xp = backend.xp
    X, y = xp.asarray(X), xp.asarray(y, np.float32)
    squared_norms, S = (X * X).sum(axis=1), xp.random.permutation(len(X))[:5000]
    eigenvalues, eigenvectors = xp.linalg.eigh(
        compute_kernel_block(xp, kernel_name, X, squared_norms, S, S)
    )
    top_eigenvalues, tail_eigenvalue = (
        eigenvalues[-rank:],
        float(eigenvalues[-rank - 1]),
    )
    W = eigenvectors[:, -rank:] * xp.sqrt(
        (1 - tail_eigenvalue / top_eigenvalues) / top_eigenvalues
    )
    eigenvalue = 1.5 * tail_eigenvalue / len(S)
    batch_size = int(1 / eigenvalue) + 1
    step_size = 1 / (1 + alpha + (batch_size - 1) * eigenvalue)
    coef, squared_residuals = xp.zeros_like(y), y * y
    deadline = time.perf_counter() + timeout
    while (
        time.perf_counter() < deadline
        and (squared_residuals.sum(axis=0) / (y * y).sum(axis=0)).max() > TOL**2
    ):
        for rows in xp.array_split(
            xp.random.permutation(len(X)), -(-len(X) // batch_size)
        ):
            block = compute_kernel_block(xp, kernel_name, X, squared_norms, rows)
            block[xp.arange(len(rows)), rows] += alpha
            residual = y[rows] - block @ coef
            squared_residuals[rows] = residual * residual
            coef[rows] += step_size * residual
            coef[S] -= W @ (W.T @ (block[:, S].T @ (step_size * residual)))
    return coef


def solve_gpytorch_cg(backend, kernel_name, X, y, alpha):
    """GPyTorch's preconditioned conjugate gradients, on the stored kernel."""
    import gpytorch
    import torch
    from gpytorch import kernels, settings

    device = "cpu" if backend.hardware.on_host else "cuda"
    X, y = (torch.as_tensor(array, dtype=torch.float32).to(device) for array in (X, y))
    kernel = (
        kernels.MaternKernel(0.5) if kernel_name == "laplace" else kernels.RBFKernel()
    )
    kernel.lengthscale = 1.0
    with (
        torch.no_grad(),
        settings.max_cholesky_size(0),
        settings.cg_tolerance(TOL),
        settings.max_preconditioner_size(100),
    ):
        matrix = kernel.to(device)(X).evaluate_kernel()
        return gpytorch.solve(matrix.add_jitter(alpha), y).cpu().numpy()


BASELINES = {
    "dense_cholesky": solve_dense_cholesky,
    "plain_eigenpro": solve_plain_eigenpro,
    "gpytorch_cg": solve_gpytorch_cg,
}
