"""The four quasi-Newton Keras optimizers: one engine, four curvature models."""

import keras
import tensorflow as tf

from tf_optim_extras import _checks
from tf_optim_extras._types import Config
from tf_optim_extras.quasi_newton import dense
from tf_optim_extras.quasi_newton.curvature import Curvature
from tf_optim_extras.quasi_newton.dense import Rule
from tf_optim_extras.quasi_newton.limited_memory import LimitedMemory
from tf_optim_extras.quasi_newton.optimizer import QuasiNewton

_register = keras.saving.register_keras_serializable(package=_checks.PACKAGE)


@_register
class LBFGS(QuasiNewton):
    """Limited-memory BFGS with a strong Wolfe line search.

    It needs the same loss on every step: the whole data set, and no dropout.
    Use it with `minimize`, `fit_full_batch`, `model.fit`, or your own loop
    through `apply(grads, variables, loss=loss)`.

    Args:
        history_size: how many pairs of steps and gradient changes to keep.
            None keeps as many as fit in 256 MiB, from 10 to 100.
        tolerance: stop when no gradient entry is larger than this. With 0, a run
            ends when rounding hides any further decrease, whatever the units.
        loss_tolerance: stop when an iteration lowers the loss by no more than
            this fraction. It counts only above rounding level.
        iterations_per_step: how many line searches a step of `model.fit` runs.
        max_matrix_bytes: refuse a history whose products, three float64 matrices
            of `history_size` squared, take more. The default allows 9,459 pairs.
        name: the optimizer's name.

    Example:

    >>> x = np.linspace(-1, 1, 20)[:, None]
    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    >>> model.compile(optimizer=toe.LBFGS(tolerance=1e-5), loss="mse")
    >>> _ = model.fit(x, 3 * x + 1, batch_size=len(x), epochs=15, verbose=0)
    >>> model.optimizer.result.status
    'converged'
    """

    _kind = "LBFGS"

    def __init__(
        self,
        *,
        history_size: int | None = None,
        tolerance: float = 0.0,
        loss_tolerance: float = 0.0,
        iterations_per_step: int = 10,
        max_matrix_bytes: int = 2**31,
        name: str | None = None,
        **kwargs: object,
    ) -> None:
        super().__init__(tolerance, loss_tolerance, iterations_per_step, name, **kwargs)
        limit = _checks.integer("max_matrix_bytes", max_matrix_bytes, at_least=1)
        if history_size is not None:
            history_size = _checks.integer("history_size", history_size, at_least=1)
            if (needed := 3 * 8 * history_size**2) > limit:
                raise ValueError(
                    f"history_size={history_size:,} takes {needed:,} bytes however few "
                    f"the weights, above max_matrix_bytes={limit:,}. Use 10 to 100 "
                    "pairs, or `BFGS`, which forgets none."
                )
        self.max_matrix_bytes = limit
        self.history_size = history_size

    def _curvature(self, size: int, dtype: tf.DType) -> Curvature:
        default = _default_history(size, dtype.size)
        return LimitedMemory(size, dtype, self.history_size or default)

    def get_config(self) -> Config:
        names = "history_size", "max_matrix_bytes"
        return super().get_config() | {name: getattr(self, name) for name in names}


class _DenseQuasiNewton(QuasiNewton):
    # The three methods hold the same state, so each can continue another's run.
    _kind = "BFGS"
    _rule: Rule

    def __init__(
        self,
        *,
        tolerance: float = 0.0,
        loss_tolerance: float = 0.0,
        iterations_per_step: int = 10,
        max_matrix_bytes: int = 2**31,
        name: str | None = None,
        **kwargs: object,
    ) -> None:
        super().__init__(tolerance, loss_tolerance, iterations_per_step, name, **kwargs)
        self.max_matrix_bytes = _checks.integer(
            "max_matrix_bytes", max_matrix_bytes, at_least=1
        )

    def _curvature(self, size: int, dtype: tf.DType) -> Curvature:
        _checks.matrix_size(size, dtype, self.max_matrix_bytes, "LBFGS")
        return dense.Dense(size, dtype, self._rule, _dense_slots(size))

    def get_config(self) -> Config:
        return super().get_config() | {"max_matrix_bytes": self.max_matrix_bytes}


@_register
class BFGS(_DenseQuasiNewton):
    """BFGS with a dense inverse Hessian. It is used as `LBFGS` is.

    Args:
        tolerance: stop when no gradient entry is larger than this. With 0, a run
            ends when rounding hides any further decrease, whatever the units.
        loss_tolerance: stop when an iteration lowers the loss by no more than
            this fraction. It counts only above rounding level.
        iterations_per_step: how many line searches a step of `model.fit` runs.
        max_matrix_bytes: refuse a larger matrix. The default allows 16,384
            float64 parameters.
        name: the optimizer's name.

    Example:

    >>> x = tf.Variable([-1.2, 1.0], dtype="float64")
    >>> rosenbrock = lambda: 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2
    >>> toe.minimize(rosenbrock, x, toe.BFGS()).status
    'converged'
    """

    _rule = staticmethod(dense.bfgs)


@_register
class SSBFGS(_DenseQuasiNewton):
    """Self-scaled BFGS (Al-Baali 1998). Its arguments are those of `BFGS`.

    Before each update it enlarges the inverse Hessian if the last step showed
    it to be too small, which plain BFGS is slow to correct.

    Example:

    >>> x = tf.Variable([1.0, 2.0], dtype="float64")
    >>> toe.minimize(lambda: tf.reduce_sum(tf.cosh(x)), x, toe.SSBFGS()).loss
    2.0
    """

    _rule = staticmethod(dense.scaled_bfgs)


@_register
class SSBroyden(_DenseQuasiNewton):
    """The self-scaled Broyden method. Its arguments are those of `BFGS`.

    It picks both the scale and the member of the Broyden family for each
    update (Urbán, Stefanou and Pons, arXiv 2405.04230). Try it first for a
    network of up to a few thousand float64 weights.

    Example:

    >>> x = tf.Variable([1.0, 2.0], dtype="float64")
    >>> toe.minimize(lambda: tf.reduce_sum(tf.cosh(x)), x, toe.SSBroyden()).loss
    2.0
    """

    _rule = staticmethod(dense.scaled_broyden)


# These two decide the shapes of saved variables, so they are part of the format.
def _dense_slots(size: int) -> int:
    """Return how many updates a dense method buffers. Few, if the matrix is small."""
    return min(max(size // 32, 1), 32)


def _default_history(size: int, item_bytes: int) -> int:
    """Return how many pairs `LBFGS` keeps by default: what fits in 256 MiB."""
    return min(max(2**28 // (2 * max(size, 1) * item_bytes), 10), 100)
