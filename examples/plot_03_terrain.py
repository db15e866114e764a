"""
Interpolating terrain
=====================

``KernelInterpolator`` interpolates all 138,632 points of a digital elevation model in
seconds. The fitted surface has a value and a gradient everywhere, so it can be drawn at
a higher resolution than the data. The elevations are Matplotlib's sample data of the
Jacksboro fault, in Tennessee.
"""

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.cbook import get_sample_data

from sklearn_eigenpro import KernelInterpolator

elevations = get_sample_data("jacksboro_fault_dem.npz")["elevation"]
grid = np.indices(elevations.shape).reshape(2, -1).T

model = KernelInterpolator("matern32", bandwidth=10, random_state=0)
model.fit(grid, elevations.ravel())
max_error = abs(model.predict(grid) - elevations.ravel()).max()
print(f"Solver: {model.solver_}. Maximum training error: {max_error:.4f} m")

# %%
# Draw one valley and its slope at 16 times the resolution.

top, left, side = 150, 200, 32
fine_grid = np.indices((16 * side, 16 * side)).reshape(2, -1).T / 16
fine_grid += [top - 0.5, left - 0.5]
surface = model.predict(fine_grid).reshape(16 * side, -1)
slopes = np.linalg.norm(model.predict_gradient(fine_grid), axis=1).reshape(
    surface.shape
)

figure, axes = plt.subplots(2, 2, figsize=(9, 7), layout="constrained")
original = elevations[top : top + side, left : left + side]
color_scale = {"cmap": "terrain", "vmin": original.min(), "vmax": original.max()}
panels = {
    "Elevation (m)": (elevations, {"cmap": "terrain"}),
    "Marked square, original (m)": (original, color_scale),
    "Marked square, interpolated (m)": (surface, color_scale),
    "Slope (m per cell)": (slopes, {"cmap": "magma"}),
}
for ax, (title, (values, style)) in zip(axes.flat, panels.items(), strict=True):
    figure.colorbar(ax.imshow(values, **style))
    ax.set(title=title, xticks=[], yticks=[])
_ = axes[0, 0].add_patch(plt.Rectangle((left, top), side, side, fill=False))
