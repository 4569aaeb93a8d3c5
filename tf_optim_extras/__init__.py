"""L-BFGS, self-scaled BFGS, Rprop and learning-rate tools for TensorFlow and Keras 3.

The names in `__all__` are the public API. The modules behind them are not.
"""

from tf_optim_extras.callbacks.plateau_monitor import PlateauMonitor
from tf_optim_extras.callbacks.quasi_newton_monitor import QuasiNewtonMonitor
from tf_optim_extras.callbacks.step_scheduler import StepLearningRateScheduler
from tf_optim_extras.full_batch.fit import fit_full_batch
from tf_optim_extras.full_batch.minimize import minimize
from tf_optim_extras.full_batch.tfp_solvers import BFGSOptimizer, LBFGSOptimizer
from tf_optim_extras.optimizers.plateau import ReduceOnPlateau, WarmupReduceOnPlateau
from tf_optim_extras.optimizers.quasi_newton_methods import (
    BFGS,
    LBFGS,
    SSBFGS,
    SSBroyden,
)
from tf_optim_extras.optimizers.rprop import IRpropMinus, IRpropPlus, iRPROPm
from tf_optim_extras.optimizers.scheduled import ScheduledOptimizer
from tf_optim_extras.plots import plot_schedule
from tf_optim_extras.range_test import find_learning_rate
from tf_optim_extras.result import Result
from tf_optim_extras.schedules.composite import LinearWarmup, SequentialSchedule
from tf_optim_extras.schedules.cyclic_function import cyclic_learning_rate
from tf_optim_extras.schedules.cyclical import (
    CyclicalLearningRate,
    ExponentialCyclicalLearningRate,
    Triangular2CyclicalLearningRate,
    TriangularCyclicalLearningRate,
)
from tf_optim_extras.schedules.one_cycle import OneCycleLearningRate

__version__ = "0.1.0"

__all__ = [
    "BFGS",
    "LBFGS",
    "SSBFGS",
    "BFGSOptimizer",
    "CyclicalLearningRate",
    "ExponentialCyclicalLearningRate",
    "IRpropMinus",
    "IRpropPlus",
    "LBFGSOptimizer",
    "LinearWarmup",
    "OneCycleLearningRate",
    "PlateauMonitor",
    "QuasiNewtonMonitor",
    "ReduceOnPlateau",
    "Result",
    "SSBroyden",
    "ScheduledOptimizer",
    "SequentialSchedule",
    "StepLearningRateScheduler",
    "Triangular2CyclicalLearningRate",
    "TriangularCyclicalLearningRate",
    "WarmupReduceOnPlateau",
    "cyclic_learning_rate",
    "find_learning_rate",
    "fit_full_batch",
    "iRPROPm",
    "minimize",
    "plot_schedule",
]
