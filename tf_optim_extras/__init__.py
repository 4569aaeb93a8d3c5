"""Levenberg-Marquardt, L-BFGS, Rprop and learning-rate tools for TensorFlow and Keras.

The public API is the names in `__all__`, and `integrations.deepxde.train`. The modules
behind them are not part of it.
"""

from tf_optim_extras import _moved as _moved
from tf_optim_extras._checks import UsageWarning
from tf_optim_extras.activations import tanh
from tf_optim_extras.callbacks.one_cycle_scheduler import OneCycleScheduler
from tf_optim_extras.callbacks.optimizer_logger import OptimizerLogger
from tf_optim_extras.callbacks.plateau_monitor import PlateauMonitor
from tf_optim_extras.callbacks.quasi_newton_monitor import QuasiNewtonMonitor
from tf_optim_extras.callbacks.step_scheduler import StepLearningRateScheduler
from tf_optim_extras.constraints import Bounds
from tf_optim_extras.full_batch.fit import fit_full_batch
from tf_optim_extras.full_batch.least_squares import least_squares
from tf_optim_extras.full_batch.minimize import minimize
from tf_optim_extras.optimizers.levenberg_marquardt import LevenbergMarquardt
from tf_optim_extras.optimizers.quasi_newton.methods import (
    BFGS,
    LBFGS,
    SSBFGS,
    SSBroyden,
)
from tf_optim_extras.optimizers.rprop import IRpropMinus, IRpropPlus, iRPROPm
from tf_optim_extras.optimizers.scheduled.optimizer import ScheduledOptimizer
from tf_optim_extras.optimizers.scheduled.plateau import (
    ReduceOnPlateau,
    WarmupReduceOnPlateau,
)
from tf_optim_extras.plots import plot_schedule
from tf_optim_extras.range_test.sweep import find_learning_rate
from tf_optim_extras.result import Result
from tf_optim_extras.schedules.composite import LinearWarmup, SequentialSchedule
from tf_optim_extras.schedules.cyclic_function import cyclic_learning_rate
from tf_optim_extras.schedules.cyclical import (
    CyclicalLearningRate,
    ExponentialCyclicalLearningRate,
    Triangular2CyclicalLearningRate,
    TriangularCyclicalLearningRate,
)
from tf_optim_extras.schedules.inverse_sqrt import InverseSqrtDecay
from tf_optim_extras.schedules.one_cycle import OneCycleLearningRate
from tf_optim_extras.state import load_state, save_state
from tf_optim_extras.tfp.solvers import BFGSOptimizer, LBFGSOptimizer
from tf_optim_extras.uncertainty.estimate import covariance
from tf_optim_extras.uncertainty.report import Covariance

__version__ = "0.2.0"

__all__ = [
    "BFGS",
    "LBFGS",
    "SSBFGS",
    "BFGSOptimizer",
    "Bounds",
    "Covariance",
    "CyclicalLearningRate",
    "ExponentialCyclicalLearningRate",
    "IRpropMinus",
    "IRpropPlus",
    "InverseSqrtDecay",
    "LBFGSOptimizer",
    "LevenbergMarquardt",
    "LinearWarmup",
    "OneCycleLearningRate",
    "OneCycleScheduler",
    "OptimizerLogger",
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
    "UsageWarning",
    "WarmupReduceOnPlateau",
    "covariance",
    "cyclic_learning_rate",
    "find_learning_rate",
    "fit_full_batch",
    "iRPROPm",
    "least_squares",
    "load_state",
    "minimize",
    "plot_schedule",
    "save_state",
    "tanh",
]
