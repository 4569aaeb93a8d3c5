"""What the engine asks of a model of the inverse Hessian H."""

from typing import Any, NamedTuple, Protocol, TypeAlias

import tensorflow as tf

#: A curvature's own state: a `NamedTuple` of tensors.
CurvatureState: TypeAlias = Any


class Pair(NamedTuple):
    """A step s = αd from gradient g, and the change y in the gradient over it.

    Here g and y are those of the loss times `unit`, which keeps yᵀy in range.
    """

    unit: tf.Tensor
    step: tf.Tensor  # α
    direction: tf.Tensor  # d
    change: tf.Tensor  # y
    ss: tf.Tensor  # sᵀs
    sg: tf.Tensor  # sᵀg
    sy: tf.Tensor  # sᵀy
    yy: tf.Tensor  # yᵀy
    index: tf.Tensor  # Pairs taken since the last reset. At 0, H starts anew.
    usable: tf.Tensor  # If false, the pair must leave H as it is.


class Curvature(Protocol):
    """A hashable description. The state it works on is a NamedTuple of tensors."""

    @property
    def size(self) -> int:
        """The number of parameters."""

    @property
    def dtype(self) -> tf.DType:
        """The dtype of vectors."""

    @property
    def slots(self) -> int:
        """How many pairs it holds as they came."""

    @property
    def unit_steps(self) -> bool:
        """Whether a search is best begun at α = 1, whatever the last decrease."""

    def specs(self) -> CurvatureState:
        """The state, with a `tf.TensorSpec` for each tensor. All start as zeros."""

    def update(self, state: CurvatureState, pair: Pair) -> CurvatureState:
        """Take in `pair`, whatever its direction was."""

    def product(self, state: CurvatureState, vector: tf.Tensor) -> tf.Tensor:
        """Return H·vector. H must hold a pair."""

    def advance(
        self, state: CurvatureState, pair: Pair, gradient: tf.Tensor
    ) -> tuple[CurvatureState, tf.Tensor]:
        """Return `update`'s state and −H·unit·gradient, reading H once less.

        It needs d = −Hg, and y as the change in the gradients that it is given.
        """
