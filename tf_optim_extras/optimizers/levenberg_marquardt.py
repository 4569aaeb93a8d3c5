"""Levenberg-Marquardt's settings and saved state, as a Keras optimizer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import keras
import numpy as np
import tensorflow as tf

from tf_optim_extras import _checks
from tf_optim_extras.numerics.flatten import Layout, backing
from tf_optim_extras.numerics.least_squares.iteration import Memory
from tf_optim_extras.optimizers.resumable import ResumableOptimizer

NEEDS_RESIDUALS = (
    "LevenbergMarquardt needs each residual, and `model.fit`, `apply` and `minimize` "
    "see only their sum. Call `tf_optim_extras.fit_full_batch(model, x, y)` or "
    "`tf_optim_extras.least_squares(residual_fn, variables)`."
)


@dataclass(eq=False)
class SavedMemory:
    """A built optimizer's variables, in a plain object that Keras does not track."""

    layout: Layout
    variables: Memory
    iterations: tf.Variable

    def read(self) -> Memory:
        """Return the values."""
        return Memory(*(variable.numpy() for variable in self.variables))

    def write(self, memory: Memory, iterations: int) -> None:
        """Store the values, and count the iterations that led to them."""
        for variable, value in zip(self.variables, memory, strict=True):
            variable.assign(np.asarray(value))
        self.iterations.assign_add(iterations)


@keras.saving.register_keras_serializable(package=_checks.PACKAGE)
class LevenbergMarquardt(ResumableOptimizer):
    """Damped Gauss-Newton steps, for `least_squares` and `fit_full_batch`.

    Each iteration takes the Jacobian J of the residuals r, solves
    (JᵀJ + λD²)v = −Jᵀr, and corrects v for the residuals' curvature. For N unknowns
    and more residuals than that, it holds an N × N matrix. A second call goes on
    with the damping λ that the first one reached.

    By default a run ends when the predicted decrease is within rounding, which
    does not depend on the problem's units.

    Args:
        tolerance: also end when no gradient entry exceeds this.
        loss_tolerance: also end when a step's decrease and its predicted decrease
            are at most this share of the loss.
        max_matrix_bytes: refuse a problem that needs a larger matrix. A few
            matrices of that size exist at a time.
        name: the optimizer's name.

    Example:

    >>> x = np.linspace(-1, 1, 50)[:, None]
    >>> layers = [keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)]
    >>> model = keras.Sequential([keras.Input((1,)), *layers])
    >>> model.compile(toe.LevenbergMarquardt(), "mse")
    >>> toe.fit_full_batch(model, x, np.sin(3 * x), target_loss=1e-6).status
    'converged'
    """

    _kind = "LevenbergMarquardt"
    uses_learning_rate = False
    _saved: SavedMemory

    def __init__(
        self,
        *,
        tolerance: float = 0.0,
        loss_tolerance: float = 0.0,
        max_matrix_bytes: int = 2**31,
        name: str | None = None,
    ) -> None:
        super().__init__(learning_rate=1.0, name=name)
        self.tolerance = _checks.real("tolerance", tolerance, at_least=0)
        self.loss_tolerance = _checks.real(
            "loss_tolerance", loss_tolerance, at_least=0, below=1
        )
        self.max_matrix_bytes = _checks.integer(
            "max_matrix_bytes", max_matrix_bytes, at_least=1
        )

    def _build_state(self, variables: Sequence[Any]) -> None:
        layout = Layout(variables)

        def add(name: str, *shape: int) -> tf.Variable:
            return backing(self._add_state(name, shape, tf.float64))

        # These names and their order are the saved format.
        memory = Memory(
            damping=add("damping"),
            polished=add("polished"),
            unresolved=add("unresolved"),
            peaks=add("peaks", layout.size),
            magnitudes=add("magnitudes", layout.size),
        )
        self._saved = SavedMemory(layout, memory, backing(self.iterations))

    def scale_loss(self, loss: Any) -> NoReturn:
        """Refuse: only a gradient step calls this."""
        raise ValueError(NEEDS_RESIDUALS)

    def apply(self, grads: Any, trainable_variables: Any = None) -> NoReturn:
        """Refuse: a gradient does not show the residuals."""
        raise ValueError(NEEDS_RESIDUALS)

    def reset(self) -> None:
        """Forget the damping and the scales, to start on an unrelated problem."""
        if self.built:
            self._saved.write(Memory.blank(self._saved.layout.size), 0)

    def get_config(self) -> dict[str, Any]:
        names = "name", "tolerance", "loss_tolerance", "max_matrix_bytes"
        return {name: getattr(self, name) for name in names}


def saved_memory(
    optimizer: LevenbergMarquardt, variables: Sequence[Any]
) -> SavedMemory:
    """Build the optimizer for `variables` if need be, and return its state."""
    optimizer.build(variables)
    known = optimizer._saved.layout.variables
    if {id(backing(v)) for v in variables} != set(map(id, known)):
        raise ValueError(
            f"This LevenbergMarquardt was built for {len(known)} variables, and the "
            f"{len(variables)} received are not those. Create a new optimizer for them."
        )
    return optimizer._saved
