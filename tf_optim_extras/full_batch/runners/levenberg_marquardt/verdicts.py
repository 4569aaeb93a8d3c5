"""Why a Levenberg-Marquardt run ended, in words."""

from typing import Any

from tf_optim_extras import _checks
from tf_optim_extras.numerics.flatten import Layout, epsilon
from tf_optim_extras.numerics.least_squares import ending
from tf_optim_extras.optimizers import verdict
from tf_optim_extras.optimizers.verdict import Verdict

_FIXED = {
    ending.WITHIN_ROUNDING: Verdict(
        "converged",
        "Even without damping, the predicted decrease is within the loss's rounding "
        "error.",
        by_rounding=True,
    ),
    ending.STATIONARY: Verdict(
        "converged",
        "No damping gives a lower point, and what the slope promises is within the "
        "loss's rounding error.",
        by_rounding=True,
    ),
    ending.PLATEAU: Verdict(
        "stalled",
        "The run is on a plateau: an unknown has no effect on the residuals here, as "
        "when an exponential has decayed to nothing. Start nearer to the solution, or "
        "set `bounds`.",
    ),
    ending.SADDLE: Verdict(
        "stalled",
        "This is a saddle point: some unknowns have no slope here, yet moving them "
        "lowers the loss. A frequency, a squared unknown or a network's kernel that "
        "starts at 0 does this. Start them away from 0.",
    ),
    ending.INFINITE_JACOBIAN: Verdict(
        "stalled",
        "The Jacobian is not finite here, or its squares overflow, although the "
        "gradient is finite. Rescale the residuals, or start elsewhere.",
    ),
    ending.NON_FINITE: verdict.NON_FINITE_START,
}


def of_status(
    status: int, norm: float, optimizer: Any, layout: Layout, precision: float
) -> Verdict:
    """Explain one of the statuses in `ending`. `precision` is the residuals' own."""
    if status == ending.RUNNING:
        return Verdict(
            "max_iterations",
            "The iterations so far have not reached a minimum: the largest gradient "
            f"entry is {norm:.3g}. Run more to go on from here.",
        )
    if status == ending.SMALL_GRADIENT:
        return verdict.small_gradient(norm, optimizer.tolerance)
    if status == ending.SMALL_DECREASE:
        return Verdict(
            "converged",
            "The last decrease and its prediction are within the loss tolerance of "
            f"{optimizer.loss_tolerance:.3g}.",
        )
    if status == ending.NO_LOWER_POINT:
        return verdict.no_lower_point(1.0, 0.0, max(layout.epsilon, precision))
    found = _FIXED[status]
    if found.status != "converged" or layout.epsilon <= precision:
        return found
    coarse = max(layout.given, key=lambda variable: epsilon(variable.dtype))
    return found._replace(
        message=f"{found.message} That error comes from "
        f"{_checks.describe_variable(coarse)}, which is less precise than the "
        'residuals. To go further, create it with dtype="float64".',
    )
