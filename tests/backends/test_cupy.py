"""GPU-specific behavior: array placement, transfers and device memory."""

import gc
import pickle
import sys

import numpy as np
import pytest
from sklearn.model_selection import GridSearchCV

from sklearn_eigenpro import EigenProClassifier, EigenProRegressor
from sklearn_eigenpro._estimators import backend_choice
from sklearn_eigenpro._linalg.cholesky import invert_stack
from sklearn_eigenpro._operator import MatrixFreeOperator
from sklearn_eigenpro.backends import CupyBackend, is_device_array
from sklearn_eigenpro.backends.cuda import backend as cuda
from sklearn_eigenpro.backends.cuda.reduced_precision import (
    FastMathPoints,
    Float16Points,
    SplitFloat16Points,
)
from sklearn_eigenpro.backends.cuda.self_test import passes_self_test, run_self_test
from sklearn_eigenpro.backends.dask import backend as dask_backend

from .. import fake_cupy
from ..reference import assert_close, compute_residual, make_regression_data


def make_block_regressor(**parameters):
    defaults = {
        "alpha": 0.01,
        "solver": "block",
        "batch_size": 100,
        "subsample_size": 50,
    }
    return EigenProRegressor(backend="cupy", random_state=0, **defaults | parameters)


def test_device_input_gives_device_predictions(cupy_backend, rng):
    X, y = make_regression_data(rng, 400, outputs=2)
    to_device, weights = cupy_backend.to_device, rng.random(400) + 0.5
    model = make_block_regressor().fit(
        to_device(X),
        to_device(y),
        to_device(weights),
        X_val=to_device(X),
        y_val=to_device(y),
    )
    assert compute_residual(model, y, weights) <= 1e-3
    assert not any(
        map(is_device_array, [*vars(model).values(), *model.history_.values()])
    )
    predictions = model.predict(to_device(X.astype(np.float32)))
    assert is_device_array(predictions)
    assert_close(predictions.get(), model.predict(X), 1e-4)
    assert predictions.dtype == np.float32


@pytest.mark.parametrize("backend_name", ["auto", "numpy", "cupy"])
def test_only_numeric_labels_are_returned_on_device(cupy_backend, rng, backend_name):
    X, y = make_regression_data(rng, noise=0)
    on_device, integer_labels = (
        cupy_backend.to_device(X),
        np.digitize(y, [-0.5, 0.5]) * 7,
    )
    model = EigenProClassifier(backend=backend_name).fit(on_device, integer_labels)
    assert model.backend_ == ("numpy" if backend_name == "numpy" else "cupy")
    np.testing.assert_array_equal(model.predict(on_device).get(), integer_labels)
    string_labels = integer_labels.astype(str)
    np.testing.assert_array_equal(
        model.fit(on_device, string_labels).predict(on_device), string_labels
    )


def test_invalid_device_arrays_raise_value_error(cupy_backend, rng):
    X, y = make_regression_data(rng)
    model, to_device = (
        EigenProRegressor(backend="cupy").fit(X, y),
        cupy_backend.to_device,
    )
    with pytest.raises(ValueError, match="expecting 4 features"):
        model.predict(to_device(X[:, :3].copy()))
    X[5, 1] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        model.predict(to_device(X))
    with pytest.raises(ValueError, match="NaN"):
        model.fit(to_device(X), y)


def test_gpu_model_unpickles_without_cupy(cupy_backend, rng, monkeypatch):
    X, y = make_regression_data(rng, 400)
    model = make_block_regressor().fit(X, y)
    expected, saved = model.predict(X), pickle.dumps(model)
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert_close(pickle.loads(saved).predict(X), expected, 1e-4)


def test_deleting_model_frees_all_device_memory(cupy_backend, rng):
    pool = cupy_backend.xp.get_default_memory_pool()
    gc.collect()
    before = pool.used_bytes()
    gc.disable()  # memory must be freed without the cycle collector
    try:
        model = make_block_regressor().fit(*make_regression_data(rng, 600, 70))
        retained_bytes = pool.used_bytes() - before
        assert model.X_fit_.nbytes <= retained_bytes < 1.1 * model.X_fit_.nbytes
        del model
        assert pool.used_bytes() == before
    finally:
        gc.enable()


def test_data_above_max_memory_is_streamed(cupy_backend, rng):
    X, y = make_regression_data(rng, 600, 80)
    model = make_block_regressor(
        max_memory="2MB", batch_size=64, subsample_size=32
    ).fit(X, y)
    assert compute_residual(model, y) <= 1e-3


def test_streaming_stays_within_max_memory(fake_device, rng):
    X, y = make_regression_data(rng, 1000, 800)
    model = make_block_regressor(
        max_memory="5MB", tol=0, max_iter=1, batch_size="auto"
    ).fit(X, y)
    model.predict(X)
    assert fake_device.peak < 5e6 + 20 * y.nbytes < X.nbytes


def test_data_is_uploaded_once(fake_device, rng):
    X, y = make_regression_data(rng, 1000, 600)
    make_block_regressor().fit(X, y)
    assert X.nbytes < fake_device.uploaded_bytes < 1.3 * X.nbytes


def test_device_data_is_not_uploaded_again(fake_device, rng):
    X, y = make_regression_data(rng, 1000, 600)
    make_block_regressor().fit(fake_cupy.asarray(X), y)
    assert fake_device.uploaded_bytes - X.nbytes < 0.3 * X.nbytes


@pytest.mark.parametrize("features", [5, 70])
def test_transfers_per_epoch_are_logarithmic_in_block_count(fake_device, rng, features):
    X, y = make_regression_data(rng, 1100, features)

    def count_transfers(batch_size, epochs):
        fake_device.uploads = fake_device.downloads = 0
        make_block_regressor(batch_size=batch_size, tol=0, max_iter=epochs).fit(X, y)
        return np.array([fake_device.uploads, fake_device.downloads])

    large_blocks, small_blocks = (
        count_transfers(batch_size, 2) - count_transfers(batch_size, 1)
        for batch_size in (300, 10)
    )
    # Three uploads per partition level; a split leaves at most two thirds on each side.
    assert small_blocks[0] - large_blocks[0] <= 3 * np.log(30) / np.log(1.5)
    assert small_blocks[1] <= large_blocks[1] + 1 < 20


@pytest.mark.parametrize("features", [5, 70, 300])
@pytest.mark.parametrize("megabytes", [8, 25])
def test_peak_device_memory_is_within_max_memory(fake_device, rng, features, megabytes):
    X, y = make_regression_data(rng, 1200, features)
    limit = megabytes * 10**6
    model = make_block_regressor(
        max_memory=limit, batch_size="auto", subsample_size="auto"
    )
    assert compute_residual(model.fit(X, y), y) <= 1e-3
    assert fake_device.peak <= limit


def test_only_failed_factorizations_are_retried(backend, rng):
    root = rng.standard_normal((3, 150, 200))
    matrices = root @ root.swapaxes(1, 2) / 200
    matrices[1] -= (np.linalg.eigvalsh(matrices[1])[0] + 1e-6) * np.eye(150)
    to_device, built = backend.to_device, []

    def build_matrix(i):
        built.append(i)
        return to_device(np.tril(matrices[i]))

    ones, empty_downdate = to_device(np.ones(150)), to_device(np.empty((150, 0)))
    inverses = invert_stack(backend, build_matrix, [ones] * 3, [empty_downdate] * 3)
    assert [inverse.was_retried for inverse in inverses] == [False, True, False]
    assert set(built[3:]) == {1}
    for matrix, (solve, jitter, _) in zip(matrices, inverses, strict=True):
        jittered = matrix + np.diag(backend.to_host(jitter))
        assert_close(
            jittered @ backend.to_host(solve(to_device(root[0]))), root[0], 1e-7
        )


@pytest.fixture
def swept_point_types(monkeypatch):
    point_types, original = [], MatrixFreeOperator.start_sweep

    def record_sweep(operator, *arguments):
        point_types.append(type(operator.load_points()))
        return original(operator, *arguments)

    monkeypatch.setattr(MatrixFreeOperator, "start_sweep", record_sweep)
    return point_types


@pytest.mark.parametrize("separation", [1, 1e-3])
def test_tensor_cores_add_at_most_one_epoch(
    cupy_backend, rng, monkeypatch, swept_point_types, separation
):
    X, y = make_regression_data(rng, 800, 90)
    X[400:] = X[:400] + separation * X[400:]
    model = make_block_regressor().fit(X, y)
    assert (SplitFloat16Points in swept_point_types, swept_point_types[-1]) == (
        True,
        Float16Points,
    )
    assert compute_residual(model, y) <= 1e-3
    monkeypatch.setattr(cuda, "_passes_self_test_once", lambda *_: False)
    assert model.n_iter_ <= make_block_regressor().fit(X, y).n_iter_ + 1


@pytest.mark.parametrize(("features", "outlier_scale"), [(5, 1), (90, 1e4)])
def test_samples_unsuited_to_float16_use_fast_math(
    cupy_backend, rng, swept_point_types, features, outlier_scale
):
    X, y = make_regression_data(rng, 600, features)
    X[0] *= outlier_scale  # beyond float16
    assert compute_residual(make_block_regressor().fit(X, y), y) <= 1e-3
    assert swept_point_types[-1] is FastMathPoints


@pytest.mark.parametrize("fault", [None, "wrong", "unsupported"])
def test_faulty_precision_level_is_skipped(
    fake_device, rng, monkeypatch, swept_point_types, fault
):
    def call_with_fault(*arguments):
        if fault == "unsupported":
            raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")
        depth = arguments[5] - 8 * (fault == "wrong")
        fake_cupy.gemmEx(*arguments[:5], depth, *arguments[6:])

    monkeypatch.setattr(CupyBackend().xp.cuda.cublas, "gemmEx", call_with_fault)
    monkeypatch.setattr(cuda, "passes_self_test", passes_self_test)
    X, y = make_regression_data(rng, 500, 90)
    assert compute_residual(make_block_regressor().fit(X, y), y) <= 1e-3
    assert swept_point_types[-1] is (FastMathPoints if fault else Float16Points)


def test_predict_downloads_once_for_many_tiles(fake_device, rng):
    X, y = make_regression_data(rng, 500, 70)
    model = make_block_regressor(max_memory="4MB").fit(X, y)
    model.predict(X)
    fake_device.downloads = fake_device.launches = 0
    model.predict(np.tile(X, (4, 1)))
    assert fake_device.launches > 50
    assert fake_device.downloads == 1


def test_predict_does_not_upload_training_samples(fake_device, rng):
    X, y = make_regression_data(rng, 500, 70)
    model = make_block_regressor().fit(X, y)
    fake_device.uploaded_bytes = 0
    model.predict(X[:1])
    assert fake_device.uploaded_bytes < X.nbytes / 20
    fake_device.uploaded_bytes = 0
    model.predict(X[:1])
    assert fake_device.uploaded_bytes < 2 * X[:1].nbytes


def test_predict_uses_current_device(fake_device, rng):
    X, y = make_regression_data(rng)
    model = make_block_regressor().fit(X, y)
    expected = model.predict(X)
    with CupyBackend().device(3):
        assert fake_device.current == 1
        assert_close(model.predict(X), expected)


def test_arrays_are_used_on_their_own_device(fake_device, rng):
    X, y = make_regression_data(rng)
    with CupyBackend().device(1):
        X_device = fake_cupy.asarray(X)
    predictions = make_block_regressor().fit(X_device, y).predict(X_device)
    assert (fake_device.current, predictions._device_id) == (0, 1)
    assert_close(predictions.get(), make_block_regressor().fit(X, y).predict(X))


@pytest.mark.parametrize("estimator", [EigenProRegressor, EigenProClassifier])
def test_score_accepts_device_arrays(cupy_backend, rng, estimator):
    X, y = make_regression_data(rng)
    arguments = X, y.round(), rng.random(200)
    model = estimator().fit(*arguments)
    assert model.score(*map(cupy_backend.to_device, arguments)) == pytest.approx(
        model.score(*arguments)
    )


def test_search_scores_device_arrays(cupy_backend, rng):
    X, y = make_regression_data(rng)
    to_device, grid = cupy_backend.to_device, {"alpha": [0.01, 100]}
    folds = [(to_device(np.arange(150)), to_device(np.arange(150, 200)))]
    search = GridSearchCV(EigenProRegressor(), grid, cv=folds, error_score="raise")
    assert search.fit(to_device(X), to_device(y)).best_params_ == {"alpha": 0.01}


def test_dask_workers_are_assigned_gpus_round_robin(fake_device):
    for rank in range(4):
        with dask_backend._open_worker_session(None, 1, 1, rank):
            assert fake_device.current == rank % 2


def test_tiles_shrink_to_fit_device_memory(fake_device, rng):
    X, y = make_regression_data(rng, 1500, 70)
    fake_device.capacity = 12 * 10**6  # the kernel alone is 18 MB in float64
    model = EigenProRegressor(backend="cupy", max_memory="1GB").fit(X, y)
    assert compute_residual(model, y) <= 1e-3


def test_out_of_memory_error_mentions_max_memory(fake_device, rng):
    fake_device.unreported_bytes = fake_device.capacity - 10**6
    with pytest.raises(MemoryError, match="max_memory"):
        EigenProRegressor(backend="cupy").fit(*make_regression_data(rng, 1000))


def test_auto_selects_gpu_only_for_large_native_kernels(fake_device, rng, monkeypatch):
    X, y = make_regression_data(rng)
    assert EigenProRegressor().fit(X, y).backend_ == "numpy"
    monkeypatch.setattr(backend_choice, "_MIN_GPU_FLOPS", 0)
    assert EigenProRegressor().fit(X, y).backend_ == "cupy"
    assert EigenProRegressor("chi2").fit(abs(X), y).backend_ == "numpy"


def test_self_test_passes(cupy_backend):
    assert run_self_test(cupy_backend) is None
    for points_type in (FastMathPoints, Float16Points, SplitFloat16Points):
        assert passes_self_test(cupy_backend, points_type)


@pytest.mark.parametrize(
    ("routine", "expected_name"),
    [
        ("_fill_by_differences", "3 features"),
        ("_finish_distances", "37 features"),
        ("_finish_products", "dot kernel"),
        ("_fused_product", "fused product"),
        ("syrk", "Cholesky"),
    ],
)
def test_faulty_routine_makes_backend_unavailable(
    fake_device, rng, monkeypatch, routine, expected_name
):
    owner = sys.modules["cupy.cublas"] if routine == "syrk" else fake_cupy.RawModule
    original = getattr(owner, routine)

    def call_with_fault(*arguments, **keywords):
        original(*arguments, **keywords)
        if routine == "syrk":
            keywords["out"] *= 1.1
        else:  # the last array is the output
            [a for a in arguments if isinstance(a, np.ndarray)][-1].flat[-1] += 0.5

    monkeypatch.setattr(owner, routine, call_with_fault)
    monkeypatch.setattr(cuda, "run_self_test", run_self_test)
    monkeypatch.setattr(backend_choice, "_MIN_GPU_FLOPS", 0)
    X, y = make_regression_data(rng)
    backend_choice._warn_cupy_unavailable.cache_clear()
    with pytest.warns(
        UserWarning, match=f"CuPy is installed.*{expected_name}"
    ) as caught:
        backends = {EigenProRegressor().fit(X, y).backend_ for _ in range(2)}
    assert (backends, len(caught)) == ({"numpy"}, 1)
    with pytest.raises(RuntimeError, match=f"{expected_name}.*has relative error"):
        EigenProRegressor(backend="cupy").fit(X, y)


def test_cholesky_of_nan_raises_linalg_error(cupy_backend, rng):
    with pytest.raises(np.linalg.LinAlgError):
        cupy_backend.cholesky(cupy_backend.to_device(np.full((3, 3), np.nan)))
    model = EigenProRegressor(
        "poly", degree=2.5, coef0=0.1, n_centers=20, backend=cupy_backend
    )
    with pytest.raises(ValueError, match=r"not positive definite|NaN"):
        model.fit(*make_regression_data(rng))


def test_self_test_detects_cholesky_that_accepts_nan(fake_device):
    class UncheckedBackend(CupyBackend):
        def cholesky(self, matrix, downdate=None):
            cuda._subtract_gram(matrix, downdate)
            return self.xp.linalg.cholesky(matrix)

    assert "rejection of NaN" in run_self_test(UncheckedBackend())


def test_fit_releases_pinned_host_buffers(fake_device, rng):
    make_block_regressor().fit(*make_regression_data(rng))
    assert fake_device.uploads > 0 == fake_device.pinned_bytes


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_eigh_stays_within_the_reported_max_memory(fake_device, rng):
    X, y = make_regression_data(rng, 600)
    model = EigenProRegressor(
        "sigmoid", gamma=1, alpha=0.01, solver="direct", backend="cupy"
    )
    with pytest.raises(ValueError, match="indefinite") as caught:
        model.set_params(max_memory="8MB").fit(X, y)
    megabytes = int(str(caught.value).split('max_memory="')[1].split("MB")[0])
    model.set_params(max_memory=f"{megabytes}MB").fit(X, y)
    assert 6 * 8 * 600**2 < fake_device.peak <= megabytes * 10**6


def test_eigh_failure_suggests_numpy_backend(fake_device, rng):
    fake_device.max_eigh_rows = 100
    model = EigenProRegressor("sigmoid", gamma=1, alpha=0.01, backend="cupy")
    with pytest.raises(ValueError, match=r'cuSOLVER.*200 rows.*backend="numpy"'):
        model.fit(*make_regression_data(rng))


def test_row_products_do_not_use_einsum(fake_device, rng):
    X, y = make_regression_data(rng, 400)
    assert not hasattr(CupyBackend().xp, "einsum")
    assert compute_residual(make_block_regressor().fit(X, y), y) <= 1e-3


def test_missing_cupy_falls_back_to_numpy_or_raises(rng, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(backend_choice, "_MIN_GPU_FLOPS", 0)
    X, y = make_regression_data(rng)
    assert EigenProRegressor().fit(X, y).backend_ == "numpy"
    with pytest.raises(RuntimeError, match=r"pip install .cupy-cuda12x\[ctk\]"):
        EigenProRegressor(backend="cupy").fit(X, y)


def test_fake_cupy_rejects_invalid_operations(fake_device):
    on_device, index = (
        fake_cupy.asarray(np.ones(3)),
        fake_cupy.asarray(np.array([1, 1])),
    )
    for invalid_operation in (
        np.asarray,
        np.ones(3).__add__,
        lambda a: a[np.array([0])],
    ):
        with pytest.raises(TypeError):
            invalid_operation(on_device)
    with pytest.raises(IndexError, match="repeated"):
        on_device[index] = 0
    with pytest.raises(IndexError, match="out of bounds"):
        on_device[index + 5]
    assert is_device_array(on_device.sum())
    assert np.isfinite(fake_cupy.cholesky(fake_cupy.asarray(-np.eye(2))).get()).all()
