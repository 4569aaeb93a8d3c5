import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import compile_options, in_mode, small_data, small_model
from tf_optim_extras.solver.loss_inbox import DeferredError, LossInbox

ERRORS = {"eager": ValueError, "graph": tf.errors.InvalidArgumentError}


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_loss_crosses_between_functions_unchanged(mode, dtype):
    inbox = LossInbox("Owner")
    put, take = in_mode(inbox.put, mode), in_mode(inbox.take, mode)
    for value in np.array([0.1, -3.3, np.inf], dtype):
        put(tf.constant([value]))
        loss, present = take()
        assert (loss.numpy(), loss.dtype, loss.shape) == (value, dtype, ())
        assert present


def test_numbers_keep_their_precision():
    inbox = LossInbox("Owner")
    assert inbox.take(0.1)[0].numpy() == np.float64(0.1)
    assert inbox.take(3)[0].dtype == tf.float64
    assert inbox.take(np.float32(0.1))[0].dtype == tf.float32
    assert inbox.take(keras.Variable(2.0))[0] == 2


def test_an_explicit_loss_wins_and_discards_the_kept_one():
    inbox = LossInbox("Owner")
    inbox.put(1.0)
    assert inbox.take(2.0)[0] == 2
    with pytest.raises(ValueError, match="Owner needs the loss"):
        inbox.take()


def test_no_loss_at_all_is_refused_while_tracing(mode):
    with pytest.raises(ValueError, match=r"Owner needs the loss.*loss=loss"):
        in_mode(LossInbox("Owner").take, mode)()


def test_a_loss_is_never_used_twice(mode):
    inbox = LossInbox("Owner")
    take = in_mode(inbox.take, mode)
    inbox.put(1.0)
    assert take()[1]
    inbox.error.check()
    if mode == "xla":
        assert not take()[1]
    with pytest.raises(ERRORS.get(mode, ValueError), match="Owner needs the loss"):
        inbox.error.check() if mode == "xla" else take()
    inbox.put(2.0)
    assert take()[0] == 2
    inbox.error.check()


@pytest.mark.parametrize("loss", [tf.ones(2), tf.constant(1), True, "low"])
def test_the_loss_must_be_a_float_scalar(loss):
    with pytest.raises(ValueError, match="floating-point scalar"):
        LossInbox("Owner").put(loss)


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_each_replica_keeps_its_own_share(strategy, mode):
    with strategy.scope():
        inbox = LossInbox("Owner")

    def put():
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        inbox.put(tf.cast(replica, tf.float32) + 1)

    in_mode(lambda: strategy.run(put), mode)()
    take = in_mode(lambda: strategy.run(inbox.take), mode)
    assert [share.numpy() for share in take()[0].values] == [1, 2]
    inbox.error.check()
    with pytest.raises(ERRORS[mode], match="Owner needs the loss"):
        take()


def test_an_error_under_xla_stays_set_until_checked():
    error = DeferredError("went wrong")

    @tf.function(jit_compile=True)
    def count_to(n):
        for i in tf.range(n):
            error.raise_if(i == 2)

    count_to(tf.constant(2))
    assert not error.is_set
    count_to(tf.constant(5))
    assert error.is_set
    with pytest.raises(ValueError, match="went wrong"):
        error.check()
    assert not error.is_set


def test_an_error_on_any_replica_is_raised(strategy):
    with strategy.scope():
        error = DeferredError("went wrong")

    def step():
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        tf.function(error.raise_if, jit_compile=True)(replica == 1)

    strategy.run(step)
    with pytest.raises(ValueError, match="went wrong"):
        error.check()
    error.check()


def test_keras_passes_each_steps_loss_to_scale_loss_before_apply(mode):
    inbox, seen = LossInbox("Owner"), tf.Variable(0.0)

    class Listener(keras.optimizers.SGD):
        def scale_loss(self, loss):
            inbox.put(loss)
            return loss

        def apply(self, grads, trainable_variables=None):
            seen.assign(inbox.take()[0])
            super().apply(grads, trainable_variables)

    model, (x, y) = small_model(), small_data()
    model.compile(Listener(0.1), "mse", **compile_options(mode))
    for _ in range(2):
        expected = np.mean((model(x).numpy() - y) ** 2)
        model.train_on_batch(x, y)
        np.testing.assert_allclose(seen.numpy(), expected, rtol=1e-5)
