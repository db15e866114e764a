"""In one to three dimensions, the tree solver matches a dense solve."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from sklearn_eigenpro import EigenProClassifier, EigenProRegressor, KernelInterpolator
from sklearn_eigenpro._estimators.kernel_choice import CANDIDATES, DISTANCE_KERNELS
from sklearn_eigenpro._operator import MaximinOrdering, tiles
from sklearn_eigenpro._operator.tree import ClusterTree, TreeSummation, cluster_tree
from sklearn_eigenpro._solvers import policy
from sklearn_eigenpro.backends.cpu import backend as cpu
from sklearn_eigenpro.kernels import DistanceKernel, Matern32

from ..reference import assert_close, compute_kernel_matrix, compute_residual
from ..resources import SmallLimitsBackend

SAMPLE_COUNT = 1600


@pytest.fixture(autouse=True)
def small_trees(monkeypatch, threaded):
    """Lower the size thresholds, so that small inputs use deep trees."""
    monkeypatch.setattr(cpu, "_MIN_COMPILED_ENTRIES", 0)
    monkeypatch.setattr(tiles, "_MIN_TREE_SHAPE", (100, 100))
    monkeypatch.setattr(cluster_tree, "_LEAF_SIZES", {1: 16, 2: 16, 3: 16})
    monkeypatch.setattr(policy, "_MIN_TREE_SIZES", dict.fromkeys((1, 2, 3), (0, 0)))
    monkeypatch.setattr(policy, "_SAMPLES_PER_TREE_EPOCH", {1: 100, 2: 100, 3: 100})


@pytest.fixture
def target_counts(monkeypatch):
    """Record the number of targets of each tree summation."""
    counts, original = [], TreeSummation.matvec

    def record_matvec(summation, *arguments, **keywords):
        counts.append(len(out := original(summation, *arguments, **keywords)))
        return out

    monkeypatch.setattr(TreeSummation, "matvec", record_matvec)
    return counts


def make_parallel_lines(rng):
    return np.c_[rng.random(SAMPLE_COUNT), rng.integers(8, size=SAMPLE_COUNT) / 8]


def make_plane_in_3d(rng):
    return rng.random((SAMPLE_COUNT, 2)) @ np.array([[1, 0.3, 0.5], [0.2, 1, -0.4]])


LAYOUTS = {
    "line": lambda rng: rng.random((SAMPLE_COUNT, 1)),
    "square": lambda rng: rng.random((SAMPLE_COUNT, 2)),
    "cube": lambda rng: rng.random((SAMPLE_COUNT, 3)),
    "clusters": lambda rng: (
        rng.random((8, 2)).repeat(SAMPLE_COUNT // 8, 0)
        + 1e-4 * rng.normal(size=(SAMPLE_COUNT, 2))
    ),
    "lines": make_parallel_lines,
    "grid": lambda rng: np.indices((40, 40)).reshape(2, -1).T / 40,
    "plane": make_plane_in_3d,
    "near-duplicates": lambda rng: (
        rng.random((SAMPLE_COUNT // 2, 2)).repeat(2, 0)
        + 1e-8 * rng.random((SAMPLE_COUNT, 2))
    ),
    "large offset": lambda rng: 1e6 + rng.random((SAMPLE_COUNT, 2)),
    "outliers": lambda rng: (
        rng.random((SAMPLE_COUNT, 2))
        * np.r_[1e3, -1e6, np.ones(SAMPLE_COUNT - 2)][:, None]
    ),
}


def evaluate_target(X):
    return np.sin(5 * (X - np.median(X, axis=0))).sum(axis=1)


def draw_queries(X, rng):
    """Return queries from very near the samples to far outside them."""
    origins = X[rng.integers(len(X), size=600)]
    return origins + np.geomspace(1e-5, 10, 600)[:, None] * rng.normal(
        size=origins.shape
    )


def fit_dense_model(model, X, y, kernel="laplace", weights=1):
    def compute_cross_kernel(queries):
        return compute_kernel_matrix(
            queries - X[-1], X - X[-1], kernel, model.bandwidth_
        )

    ridge = np.diag(model.alpha_ / weights * np.ones(len(X)))
    coef = np.linalg.solve(compute_cross_kernel(X) + ridge, y - model.intercept_)
    return lambda queries: compute_cross_kernel(queries) @ coef + model.intercept_


@pytest.mark.parametrize(
    ("layout", "bandwidth"),
    [*((name, 0.5) for name in LAYOUTS), *(("square", s) for s in (1e-3, 0.03, 100))],
)
def test_interpolant_matches_dense_solve(rng, target_counts, layout, bandwidth):
    X = LAYOUTS[layout](rng)
    y, X_new = evaluate_target(X), draw_queries(X, rng)
    model = KernelInterpolator(bandwidth=bandwidth, random_state=0).fit(X, y)
    assert (model.solver_, model.converged_) == ("tree", True)
    assert compute_residual(model, y) <= 1e-6
    errors = model.predict(X_new) - fit_dense_model(model, X, y)(X_new)
    assert target_counts[-1] == len(X_new)
    assert np.mean(errors**2) ** 0.5 <= 3e-6 * y.std()


@pytest.mark.parametrize(
    ("kernel", "bandwidth", "alpha"),
    [("laplace", [0.1, 3], 0.01), ("matern32", 0.1, 1e-4), ("gaussian", 0.6, 0.01)],
)
def test_weighted_multioutput_fit_matches_dense_solve(rng, kernel, bandwidth, alpha):
    X, weights = rng.random((SAMPLE_COUNT, 2)), rng.uniform(0.1, 10, SAMPLE_COUNT)
    y = np.c_[
        evaluate_target(X),
        1e6 * rng.normal(size=SAMPLE_COUNT),
        rng.random((SAMPLE_COUNT, 16)),
    ]
    model = EigenProRegressor(kernel, bandwidth=bandwidth, alpha=alpha, tol=1e-6)
    assert model.fit(X, y, weights).solver_ == "tree"
    assert compute_residual(model, y, weights) <= 1e-6
    X_new = draw_queries(X, rng)
    errors = model.predict(X_new) - fit_dense_model(model, X, y, kernel, weights)(X_new)
    assert (errors.std(axis=0) <= 1e-5 * y.std(axis=0) + 1e-12).all()


def test_constant_output_is_interpolated(rng):
    X = rng.random((SAMPLE_COUNT, 2))
    model = KernelInterpolator().fit(
        X, y := np.c_[evaluate_target(X), np.ones(SAMPLE_COUNT)]
    )
    assert model.solver_ == "tree"
    assert_close(model.predict(X), y, 1e-5)


def test_early_stopping_classifier_validates_with_tree(rng, target_counts):
    X = rng.random((SAMPLE_COUNT, 2))
    model = EigenProClassifier(early_stopping=True, random_state=0)
    assert (
        model.fit(X, labels := np.digitize(evaluate_target(X), [-0.5, 0.5])).solver_
        == "tree"
    )
    assert min(target_counts) < SAMPLE_COUNT // 5  # the validation samples
    assert model.score(X, labels) > 0.97


def test_tree_gradients_match_direct_gradients(rng, target_counts):
    X = rng.random((SAMPLE_COUNT, 2))
    model, X_new = KernelInterpolator().fit(X, evaluate_target(X)), draw_queries(X, rng)
    target_counts.clear()
    tree_gradients = model.predict_gradient(X_new)
    assert target_counts == [len(X_new)]
    assert_close(tree_gradients[::7], model.predict_gradient(X_new[::7]), 1e-6)


def test_zero_tol_does_not_fall_back_from_tree(rng):
    X = rng.random((SAMPLE_COUNT, 2))
    model = KernelInterpolator(tol=0, max_iter=12).fit(X, evaluate_target(X))
    assert (model.solver_, model.n_iter_) == ("tree", 12)
    assert compute_residual(model, evaluate_target(X)) <= 1e-10


def test_warm_start_converges_in_one_epoch(rng):
    X = rng.random((SAMPLE_COUNT, 2))
    model = KernelInterpolator(warm_start=True).fit(X, evaluate_target(X))
    assert model.fit(X, evaluate_target(X)).n_iter_ == 1
    assert compute_residual(model, evaluate_target(X)) <= 1e-6


class Wendland(DistanceKernel):
    def profile(self, t):
        r = np.minimum(np.sqrt(t), 1)
        return (1 - r) * (1 - r) * (1 - r) * (1 - r) * (4 * r + 1)


class SmoothKernel(DistanceKernel):
    def profile(self, t):
        return Matern32().profile(t)  # whose compiled loops another test shares


@pytest.mark.parametrize("kernel", [Wendland(0.4), SmoothKernel(0.1)])
def test_custom_kernel_uses_tree_only_if_smooth(rng, target_counts, kernel):
    X = rng.random((SAMPLE_COUNT, 2))
    model = EigenProRegressor(kernel, alpha=1e-3, tol=1e-8).fit(
        X, y := evaluate_target(X)
    )
    fitted = kernel(X) @ model.dual_coef_ + model.intercept_
    assert_close(fitted + 1e-3 * model.dual_coef_, y, 1e-7)
    assert_close(model.predict(X), fitted, 1e-7)
    assert bool(target_counts) == isinstance(kernel, SmoothKernel)


@pytest.mark.parametrize("name", CANDIDATES)
def test_builtin_kernels_and_derivatives_are_smooth(name):
    formula = DISTANCE_KERNELS[name]().formula
    assert formula.is_smooth
    assert formula.slope.is_smooth


def test_converges_with_repeated_huge_fill_value(rng):
    X = rng.random((SAMPLE_COUNT, 2))
    y, X[: SAMPLE_COUNT // 4, 0] = evaluate_target(X), 1e20
    assert EigenProRegressor(bandwidth=1.0, solver="tree").fit(X, y).converged_


def test_gaussian_kernel_reaches_tight_tol(rng):
    X, y = rng.random((SAMPLE_COUNT, 2)), rng.random(SAMPLE_COUNT)
    model = EigenProRegressor(
        "gaussian", bandwidth=0.5, alpha=1e-6, tol=1e-7, solver="tree"
    )
    assert compute_residual(model.fit(X, y), y) <= 1e-7


def test_auto_falls_back_from_tree_on_singular_system(rng):
    X = rng.random((SAMPLE_COUNT, 2))
    model = KernelInterpolator("gaussian", backend=SmallLimitsBackend()).fit(
        X, evaluate_target(X)
    )
    assert model.solver_ != "tree"
    assert_close(model.predict(X), evaluate_target(X), 1e-5)


@pytest.mark.parametrize(
    ("features", "parameters"),
    [(4, {}), (2, {"kernel": "laplacian"}), (2, {"max_memory": "700kB"})],
)
def test_unsupported_tree_is_skipped_by_auto_and_raises_if_requested(
    rng, features, parameters
):
    X = rng.random((SAMPLE_COUNT, features))
    model = EigenProRegressor(**parameters)
    assert model.fit(X, evaluate_target(X)).solver_ != "tree"
    with pytest.raises(ValueError, match="Use solver="):
        model.set_params(solver="tree").fit(X, evaluate_target(X))


@pytest.mark.parametrize("sample_count", [1, 2, 3, 40])
def test_tiny_dataset_is_interpolated(rng, sample_count):
    X = rng.random((sample_count, 2))
    model = KernelInterpolator(solver="tree").fit(X, y := rng.random(sample_count))
    assert_close(model.predict(np.tile(X, (200, 1))), np.tile(y, 200), 1e-5)


@pytest.mark.parametrize("layout", ["cube", "outliers", "grid"])
def test_each_pair_of_points_is_counted_once(rng, layout):
    sources = LAYOUTS[layout](rng)
    targets, sources = ClusterTree(draw_queries(sources, rng)), ClusterTree(sources)
    assert (
        count_pair_coverage(
            cluster_tree.InteractionLists.from_trees(targets, sources), targets, sources
        )
        == 1
    ).all()
    between_leaves = count_pair_coverage(
        cluster_tree.InteractionLists.from_distinct_leaves(sources), sources, sources
    )
    within_leaves = count_pair_coverage(
        cluster_tree.InteractionLists.from_same_leaf(sources), sources, sources
    )
    assert (between_leaves + between_leaves.T + within_leaves == 1).all()


def count_pair_coverage(pairs, targets, sources):
    counts = np.zeros((len(targets), len(sources)), int)
    runs = np.repeat(np.arange(len(pairs.indptr) - 1), np.diff(pairs.indptr))
    sides = targets.ranges[runs // 2], sources.ranges[pairs.indices // 2]
    for t, s in zip(*sides, strict=True):
        counts[slice(*t), slice(*s)] += 1
    return counts


@pytest.mark.parametrize("dimension", [1, 2, 3])
def test_maximin_predecessors_match_brute_force(rng, dimension):
    X = rng.standard_normal((400, dimension)) ** 3
    tree = ClusterTree(np.vstack([X, X[:5]]))
    ordering, distances = MaximinOrdering(tree), cdist(tree.points.T, tree.points.T)
    distances[ordering.ranks[:, None] <= ordering.ranks] = np.inf
    found = ordering.find_predecessors(slice(0, len(tree)), 7)
    np.testing.assert_allclose(
        np.where(found < 0, np.inf, np.take_along_axis(distances, found, 1)),
        np.sort(distances)[:, :7],
    )
    spacings = distances.min(axis=1)[np.argsort(ordering.ranks)]
    assert (spacings[1:] <= 2.01 * np.minimum.accumulate(spacings)[:-1]).all()


def test_dense_clusters_converge_in_few_products(rng, target_counts):
    X = rng.random((4000, 2))
    X[400:] = X[rng.integers(10, size=3600)] + 0.003 * rng.standard_normal((3600, 2))
    assert KernelInterpolator().fit(X, evaluate_target(X)).converged_
    assert len(target_counts) <= 9
