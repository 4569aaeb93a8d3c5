"""Module paths that released pickles hold, and where their contents are now."""

import importlib
import sys

_MODULES = {
    "full_batch.tfp_solvers": "tfp.solvers",
    "optimizers.plateau": "optimizers.scheduled.plateau",
    "optimizers.quasi_newton_methods": "optimizers.quasi_newton.methods",
    "range_curve": "range_test.curve",
}

for _old, _new in _MODULES.items():
    sys.modules[f"{__package__}.{_old}"] = importlib.import_module(
        f"{__package__}.{_new}"
    )
