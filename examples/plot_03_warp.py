"""
Warping with landmarks
======================

A thin-plate spline with two outputs moves each landmark to its target, and bends the
plane between them as little as possible. An affine map takes no bending, so its
``rkhs_norm_`` is 0.
"""

import matplotlib.pyplot as plt
import numpy as np

from sklearn_eigenpro import KernelInterpolator

landmarks = np.array([[0, 0], [100, 0], [0, 100], [100, 100], [50, 50]])
targets = {
    "Shear": landmarks @ [[1, 0], [0.25, 0.9]],
    "Center moved": np.vstack([landmarks[:4], [68, 62]]),
}
grid = np.mgrid[0:101:2, 0:101:2].transpose(1, 2, 0)

figure, axes = plt.subplots(1, 2, figsize=(9, 4), layout="constrained")
for ax, (name, moved) in zip(axes, targets.items(), strict=True):
    warp = KernelInterpolator("thin_plate_spline").fit(landmarks, moved)
    warped = warp.predict(grid.reshape(-1, 2)).reshape(grid.shape)
    for lines in (warped[::5], warped.transpose(1, 0, 2)[::5]):
        ax.plot(*lines.T, color="gray", linewidth=0.8)
    ax.scatter(*landmarks.T, facecolors="none", edgecolors="C0", s=90, label="Landmark")
    ax.scatter(*moved.T, color="C3", s=20, zorder=3, label="Target")
    ax.set(title=f"{name}: rkhs_norm_ = {warp.rkhs_norm_:.0f}", aspect="equal")
_ = axes[1].legend(loc="upper left", bbox_to_anchor=(1, 1))
