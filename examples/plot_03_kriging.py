"""
Kriging, its error map and a simulation
=======================================

A survey has measured a hillside at 400 points, and has missed its eastern edge. With
``trend="linear"`` the model is universal kriging, which continues the slope there. The
elevations are Matplotlib's sample data of the Jacksboro fault, in Tennessee.
"""

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.cbook import get_sample_data

from sklearn_eigenpro import KernelInterpolator

elevations = get_sample_data("jacksboro_fault_dem.npz")["elevation"][140:240, 160:260]
grid = np.indices(elevations.shape).reshape(2, -1).T
measured = np.random.default_rng(0).choice(np.flatnonzero(grid[:, 1] < 80), 400, False)

model = KernelInterpolator("matern32", bandwidth="cv", trend="linear", random_state=0)
model.fit(grid[measured], elevations.ravel()[measured])
mean, std = model.predict(grid, return_std=True)
is_covered = abs(mean - elevations.ravel()) <= 1.96 * std + 1e-6
print(f"The mean ± 1.96 std covers {is_covered.mean():.0%} of the true elevations.")

# %%
# The mean is smoother than the terrain. A conditional simulation passes through the
# same measurements, and has the roughness that the kernel expects between them.

simulation = model.sample_y(grid)[:, 0]

figure, axes = plt.subplots(2, 2, figsize=(9, 7), layout="constrained")
color_scale = {"cmap": "terrain", "vmin": elevations.min(), "vmax": elevations.max()}
panels = {
    "True elevation (m), and the survey": (elevations, color_scale),
    "Kriging mean (m)": (mean, color_scale),
    "Standard deviation (m)": (std, {"cmap": "magma"}),
    "Conditional simulation (m)": (simulation, color_scale),
}
for ax, (title, (values, style)) in zip(axes.flat, panels.items(), strict=True):
    figure.colorbar(ax.imshow(values.reshape(elevations.shape), **style))
    ax.set(title=title, xticks=[], yticks=[])
_ = axes[0, 0].scatter(*grid[measured].T[::-1], s=2, color="black")
