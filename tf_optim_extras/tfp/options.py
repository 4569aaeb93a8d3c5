"""The keyword arguments of TFP's solvers: checked, and turned into a run's start."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from tf_optim_extras import _checks
from tf_optim_extras.operations import count, scalar
from tf_optim_extras.tfp.iteration import TFPSettings, TFPState
from tf_optim_extras.tfp.steps import TFPSteps

_ESTIMATE = "initial_inverse_hessian_estimate"
_TOLERANCES = "tolerance", "x_tolerance", "f_relative_tolerance", "f_absolute_tolerance"
_COUNTS = "max_line_search_iterations", "parallel_iterations", "num_correction_pairs"
_FLAGS = "scale_initial_inverse_hessian", "validate_args"
_STARTS = (
    "value_and_gradients_function",
    "initial_position",
    "previous_optimizer_results",
)

# A relative decrease this small makes a run ask whether it is at a minimum.
_SLOW = 1e-8
_INHERITED = "x_tolerance", "f_relative_tolerance"

#: TFP's keyword arguments, by name.
Keywords: TypeAlias = dict[str, Any]

_SHARED: Keywords = {
    "f_absolute_tolerance": 0.0,
    "max_iterations": None,
    "max_line_search_iterations": 50,
    "parallel_iterations": 1,
    "stopping_condition": None,
    "name": None,
}
DEFAULTS: dict[str, Keywords] = {
    "bfgs_kwargs": _SHARED | {_ESTIMATE: None} | dict.fromkeys(_FLAGS, True),
    "lbfgs_kwargs": _SHARED | {"num_correction_pairs": 10},
}


def resolve(argument: str, given: object, tolerance: object) -> Keywords:
    """Return every option, with the checked entries of `given` over the defaults."""
    tolerance = 0.0 if tolerance is None else tolerance
    tolerance = _checks.real("tolerance", tolerance, at_least=0)
    if not isinstance(given, Mapping):
        raise TypeError(
            f"`{argument}` must be a dict of TFP's keyword arguments, or None. "
            f"Received: {argument}={given!r}"
        )
    options: Keywords = dict.fromkeys(_TOLERANCES, tolerance) | DEFAULTS[argument]
    for key, value in given.items():
        if key in options:
            options[key] = _checked(key, f"{argument}[{key!r}]", value)
        elif value is None and key in (*_STARTS, _ESTIMATE):
            continue
        elif key in _STARTS:
            raise ValueError(
                f"`{argument}` cannot hold {key!r}: a run minimises `loss_func` from "
                "the model's weights. Leave it out. To continue a run with its "
                "curvature, use `tf_optim_extras.minimize` with `LBFGS` or `BFGS`."
            )
        else:
            raise ValueError(
                f"`{argument}` holds {key!r}, which this TFP solver does not take. Use "
                f"only {', '.join(map(repr, options))}."
            )
    if options.get(_ESTIMATE) is not None and options["validate_args"]:
        _require_positive_definite(options[_ESTIMATE])
    return options


def provisional(given: Keywords, tolerance: float | None) -> dict[str, float]:
    """Return the options that set apart the tolerances which need confirming.

    A user who names one, or loosens `tolerance`, has asked for an early end.
    """
    if tolerance is None:
        named = "f_relative_tolerance" in given
        return {} if named else {"default_f_relative_tolerance": _SLOW}
    options: dict[str, float] = {}
    for key in _INHERITED:
        if key not in given and tolerance <= _SLOW:
            options |= {key: 0.0, f"default_{key}": tolerance}
    return options


def _checked(key: str, name: str, value: object) -> object:
    if key in _TOLERANCES:
        return _checks.real(name, value, at_least=0)
    if key in _COUNTS:
        return min(_checks.integer(name, value, at_least=1), tf.int32.max)
    if key == "max_iterations":
        return _checks.integer(name, value)
    if key in _FLAGS:
        plain = value.numpy() if hasattr(value, "numpy") else value
        if not isinstance(plain, int | np.bool_ | np.integer):
            raise TypeError(f"`{name}` must be True or False. Received: {value!r}")
        return bool(plain)
    if key == "stopping_condition" and value is not None:
        _checks.function(name, value, "fn(converged, failed)")
    if key == _ESTIMATE and value is not None:
        matrix = np.asarray(value)
        square = matrix.ndim == 2 and matrix.shape[0] == matrix.shape[1]
        if (
            not square
            or matrix.dtype.kind not in "fiu"
            or not np.isfinite(matrix).all()
        ):
            raise ValueError(
                f"`{name}` must be a square matrix of finite numbers, but it has shape "
                f"{matrix.shape} and dtype {matrix.dtype}."
            )
        return matrix
    return value


def _require_positive_definite(matrix: np.ndarray) -> None:
    try:
        np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        fault = "positive definite. Add a multiple of the identity"
    else:
        if np.array_equal(matrix, matrix.T):
            return
        fault = "symmetric. Pass `(matrix + matrix.T) / 2`"
    raise ValueError(f"`{_ESTIMATE}` is not {fault}, or leave it out.")


def settings(options: Keywords, precision: float) -> TFPSettings:
    """Return the settings that are fed to a run."""
    return TFPSettings(
        **{key: scalar(options[key]) for key in _TOLERANCES},
        **{f"default_{k}": scalar(options.get(f"default_{k}", 0)) for k in _INHERITED},
        max_line_search_iterations=count(options["max_line_search_iterations"]),
        epsilon=scalar(precision),
    )


def check_size(options: Keywords, size: int) -> None:
    """Refuse an initial matrix that does not fit `size` parameters."""
    matrix = options.get(_ESTIMATE)
    if matrix is not None and len(matrix) != size:
        raise ValueError(
            f"`{_ESTIMATE}` has shape {matrix.shape}, but the model has {size} "
            f"trainable parameters. Pass a matrix of shape {(size, size)}."
        )


def first_state(options: Keywords, solver: TFPSteps, point: tf.Tensor) -> TFPState:
    """Return the state at `point`, with any inverse Hessian that the user has given."""
    state = solver.init(point)
    if (matrix := options.get(_ESTIMATE)) is not None:
        state = state._replace(
            curvature=(tf.constant(matrix.astype(point.dtype.as_numpy_dtype)),)
        )
    rescale = options.get("scale_initial_inverse_hessian", True)
    return state._replace(rescale=tf.constant(rescale))
