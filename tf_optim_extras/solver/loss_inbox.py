"""How the loss reaches an optimizer, and how a traced step reports an error."""

import threading

import tensorflow as tf

from tf_optim_extras import _internals
from tf_optim_extras._types import TensorLike


def _replica_local(initial: float, dtype: tf.DType) -> tf.Variable:
    """A scratch variable that each replica writes for itself. It is not saved."""
    with tf.init_scope():
        return tf.Variable(
            initial,
            dtype=dtype,
            trainable=False,
            synchronization=tf.VariableSynchronization.ON_READ,
            aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA,
        )


class DeferredError:
    """An error that a step raises at once where it can, and otherwise later.

    Eager code raises `ValueError` and a graph fails an assertion. XLA drops
    assertions, so there the error stays set until `check` raises it.
    """

    def __init__(self, message: str) -> None:
        self.message = message
        self._set = _replica_local(0, tf.int64)
        self._strategy = tf.distribute.get_strategy()

    @property
    def is_set(self) -> tf.Tensor:
        """Whether a compiled step has met the error since the last `check`."""
        return tf.convert_to_tensor(self._set) > 0

    def raise_if(self, condition: tf.Tensor, is_checked: bool = False) -> tf.Tensor:
        """Report the error if the scalar `condition` holds, and return `condition`.

        In a graph, whatever depends on the result waits for the assertion. There is
        none if `is_checked` promises that `check` follows each step.
        """
        if tf.executing_eagerly():
            if condition:
                raise ValueError(self.message)
            return tf.constant(False)
        assertions = []
        if not (is_checked or _internals.in_xla()):
            assertions.append(tf.debugging.Assert(~condition, [self.message]))
        with tf.control_dependencies(assertions):
            self._set.assign(tf.cast(self.is_set | condition, tf.int64))
            return tf.identity(condition)

    def check(self) -> None:
        """Raise and clear an error that a compiled step left behind."""
        if not tf.executing_eagerly():
            return
        # Local copies only: one worker may check without the others.
        copies = self._strategy.experimental_local_results(self._set)
        if any(copy.numpy() for copy in copies):
            for copy in copies:
                copy.assign(0)
            raise ValueError(self.message)


class LossInbox:
    """Carries the loss from `optimizer.scale_loss` to `optimizer.apply`.

    Keras's `train_step` passes the loss to `scale_loss` before it takes
    gradients, and nowhere else. That is no documented contract, so a step that
    skips the call is an error and never reuses an old loss. The loss travels
    in a variable because the two calls may lie in different graphs or threads.
    """

    def __init__(self, owner: str) -> None:
        self.error = DeferredError(
            f"{owner} needs the loss, and this step supplied none. In your own loop "
            "or `train_step`, call `optimizer.apply(grads, variables, loss=loss)`. "
            "Loss scaling hides the loss: do not use `LossScaleOptimizer`, and with "
            "mixed precision pass `auto_scale_loss=False` to `compile`. For a DeepXDE "
            "model, call `tf_optim_extras.integrations.deepxde.train`."
        )
        self._loss = _replica_local(0.0, tf.float64)
        self._fresh = _replica_local(0, tf.int64)
        self._dtype: tf.DType | None = None
        self._traced = threading.local()  # Each replica is traced in its own thread.

    def put(self, loss: TensorLike) -> None:
        """Keep this replica's share of the loss for the next `take`."""
        loss = _scalar(loss)
        self._dtype, self._traced.loss = loss.dtype, loss
        self._loss.assign(tf.cast(loss, tf.float64))
        self._fresh.assign(tf.constant(1, tf.int64))

    def take(self, loss: TensorLike | None = None) -> tuple[tf.Tensor, tf.Tensor]:
        """Return this replica's share of the loss, and whether there was one.

        An explicit `loss` wins over the kept one. Where there was none, the
        caller must leave the weights alone.
        """
        kept = vars(self._traced).pop("loss", None)
        if loss is None and tf.is_symbolic_tensor(kept):
            # The tensor itself shows how the loss comes from the weights.
            loss = kept if kept.graph is tf.compat.v1.get_default_graph() else None
        if loss is not None:
            loss, present = _scalar(loss), tf.constant(True)
        elif self._dtype is None:
            raise ValueError(self.error.message)
        else:
            present = ~self.error.raise_if(tf.convert_to_tensor(self._fresh) == 0)
            loss = tf.cast(tf.convert_to_tensor(self._loss), self._dtype)
        if self._dtype is not None:
            self._fresh.assign(tf.constant(0, tf.int64))
        return loss, present


def _scalar(loss: TensorLike) -> tf.Tensor:
    if type(loss) in (int, float):
        loss = tf.constant(loss, tf.float64)
    loss = tf.stop_gradient(tf.convert_to_tensor(loss))
    if loss.shape.num_elements() not in (1, None) or not loss.dtype.is_floating:
        raise ValueError(
            f"`loss` must be a floating-point scalar, but it has shape {loss.shape} "
            f"and dtype {loss.dtype.name}. Reduce it, for example with "
            "`tf.reduce_mean`."
        )
    return tf.reshape(loss, [])
