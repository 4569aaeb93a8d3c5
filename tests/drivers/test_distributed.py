import pathlib
import sys
import time

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_optim_extras as toe
from tests.drivers.worker import runs
from tests.helpers import flat_weights, small_data, small_model
from tests.problem.spies import recordings

pytestmark = pytest.mark.usefixtures("float64")

ROOT = pathlib.Path(__file__).parents[2]


def regularised(optimizer):
    model = small_model()
    model.layers[0].kernel.regularizer = keras.regularizers.L2(1e-3)
    model.compile(optimizer, "mse", metrics=["mae"])
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "options"),
    [
        (toe.LBFGS, {"validation_data": small_data(9, seed=1)}),
        (toe.SSBroyden, {"batch_size": 10}),
        (toe.IRpropMinus, {}),
        (toe.IRpropPlus, {"jit_compile": True}),
    ],
)
def test_uneven_shards_match_one_device(strategy, method, options):
    x, y = small_data(47)
    options = {"max_iterations": 20, "sample_weight": np.linspace(0, 1, 47)} | options
    alone = regularised(method())
    expected = toe.fit_full_batch(alone, x, y, **options | {"jit_compile": False})
    with strategy.scope():
        model = regularised(method())
    result = toe.fit_full_batch(model, x, y, **options)
    assert result.history.keys() == expected.history.keys()
    for name, values in expected.history.items():
        np.testing.assert_allclose(result.history[name], values, atol=1e-8)
    np.testing.assert_allclose(flat_weights(model), flat_weights(alone), atol=1e-8)
    for variable in model.weights:
        np.testing.assert_array_equal(
            *strategy.experimental_local_results(variable.value)
        )


@pytest.mark.slow
def test_minimize_sums_over_per_replica_args(strategy, monkeypatch):
    x, y = small_data(47)
    rows, traces = set(), recordings(monkeypatch)

    def run(model, args):
        def loss(x, y):
            rows.add(x.shape[0])
            return tf.reduce_sum((model(x) - y) ** 2) / 47

        optimizer = toe.BFGS()
        for _ in range(2):
            toe.minimize(
                loss, model, optimizer, args=args, max_iterations=10, jit_compile=False
            )
        return flat_weights(model)

    def shard(context):
        rows = slice(0, 30) if context.replica_id_in_sync_group == 0 else slice(30, 47)
        return tf.constant(x[rows]), tf.constant(y[rows])

    expected = run(small_model(), (x, y))
    for args in (strategy.experimental_distribute_values_from_function(shard), (x, y)):
        with strategy.scope():
            model = small_model()
        np.testing.assert_allclose(run(model, args), expected, atol=1e-8)
    assert (rows, len(traces)) == ({None, 47, 30, 17}, 3)  # None is any length.


@pytest.mark.slow
def test_a_term_that_keras_divides_among_replicas_is_not_miscounted(strategy):
    class OwnLoss(keras.Sequential):
        def compute_loss(self, x, y, y_pred, sample_weight):
            return keras.losses.MeanSquaredError()(y, y_pred)

    with strategy.scope():
        model = OwnLoss([keras.Input((3,)), keras.layers.Dense(1)])
        model.compile(toe.LBFGS())
    with pytest.raises(ValueError, match="overridden `compute_loss`"):
        toe.fit_full_batch(model, *small_data())


def test_an_rprop_from_outside_the_scope_is_refused(strategy):
    with strategy.scope():
        model = regularised("adam")
    with pytest.raises(ValueError, match=r"strategy.scope\(\)"):
        toe.fit_full_batch(model, *small_data(), optimizer=toe.IRpropMinus())


@pytest.mark.slow
def test_two_workers_match_one_device(example, tmp_path, monkeypatch):
    two_workers = example("two_workers")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    command = [sys.executable, "-m", "tests.drivers.worker", str(tmp_path)]
    assert two_workers.supervise(two_workers.start_workers(command), 200)
    first, second = (np.load(tmp_path / f"{index}.npz") for index in range(2))
    for name, expected in runs(tf.distribute.get_strategy()).items():
        np.testing.assert_array_equal(first[name], second[name])
        np.testing.assert_allclose(first[name], expected, atol=1e-8)


@pytest.mark.slow
def test_a_restart_after_a_worker_dies_carries_on(
    example, tmp_path, monkeypatch, capfd
):
    two_workers = example("two_workers")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    arguments = ["--directory", str(tmp_path), "--iterations"]
    command = [sys.executable, two_workers.__file__, "--worker", *arguments, "100000"]
    workers = two_workers.start_workers(command)
    deadline = time.monotonic() + 300
    path = tmp_path / "state.weights.h5"
    while not path.exists() and time.monotonic() < deadline:
        assert all(worker.poll() is None for worker in workers)
        time.sleep(0.02)
    workers[1].kill()
    assert not two_workers.supervise(workers)

    saved = two_workers.make_model()
    toe.load_state(path, saved, saved.optimizer)
    done = saved.optimizer.result.iterations
    assert done >= 10
    two_workers.main([*arguments, str(done + 10)])
    assert capfd.readouterr().out.count(f"from iteration {done} ") == 2
    toe.fit_full_batch(
        saved, *two_workers.make_data(), max_iterations=10, jit_compile=False
    )
    for index in range(2):
        weights = np.load(tmp_path / f"weights-{index}.npz").values()
        found = np.concatenate([np.ravel(weight) for weight in weights])
        np.testing.assert_allclose(found, flat_weights(saved), atol=1e-8)
