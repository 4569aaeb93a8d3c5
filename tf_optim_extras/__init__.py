"""Levenberg-Marquardt, L-BFGS, Rprop and learning-rate tools for TensorFlow and Keras.

The public API is the names in `__all__`, and `integrations.deepxde.train`. The modules
behind them are not part of it.
"""

import sys

from tf_optim_extras._checks import UsageWarning
from tf_optim_extras.curve_fits.curve_fit import curve_fit
from tf_optim_extras.curve_fits.fit import Fit
from tf_optim_extras.drivers.fit import fit_full_batch
from tf_optim_extras.drivers.functions import least_squares, minimize
from tf_optim_extras.fitting.covariance import covariance
from tf_optim_extras.fitting.report import Covariance
from tf_optim_extras.gauss_newton.optimizer import LevenbergMarquardt
from tf_optim_extras.problem.activations import tanh
from tf_optim_extras.problem.bounds import Bounds
from tf_optim_extras.quasi_newton.methods import BFGS, LBFGS, SSBFGS, SSBroyden
from tf_optim_extras.quasi_newton.monitor import QuasiNewtonMonitor
from tf_optim_extras.rates.callbacks.logger import OptimizerLogger
from tf_optim_extras.rates.callbacks.one_cycle import OneCycleScheduler
from tf_optim_extras.rates.callbacks.plateau_monitor import PlateauMonitor
from tf_optim_extras.rates.callbacks.step_scheduler import StepLearningRateScheduler
from tf_optim_extras.rates.plateau import ReduceOnPlateau, WarmupReduceOnPlateau
from tf_optim_extras.rates.range_test.curve import RangeTestResult
from tf_optim_extras.rates.range_test.sweep import find_learning_rate
from tf_optim_extras.rates.scheduled import ScheduledOptimizer
from tf_optim_extras.rates.schedules.composite import LinearWarmup, SequentialSchedule
from tf_optim_extras.rates.schedules.cyclical import (
    CyclicalLearningRate,
    ExponentialCyclicalLearningRate,
    Triangular2CyclicalLearningRate,
    TriangularCyclicalLearningRate,
)
from tf_optim_extras.rates.schedules.inverse_sqrt import InverseSqrtDecay
from tf_optim_extras.rates.schedules.momentum import CycleMomentum
from tf_optim_extras.rates.schedules.one_cycle import OneCycleLearningRate
from tf_optim_extras.rates.schedules.plotting import plot_schedule
from tf_optim_extras.rates.schedules.triangle import cyclic_learning_rate
from tf_optim_extras.rates.tables import StoredSchedule
from tf_optim_extras.result import Result
from tf_optim_extras.rprop.optimizers import IRpropMinus, IRpropPlus, iRPROPm
from tf_optim_extras.saving.formats import admit_old_pickles
from tf_optim_extras.saving.state_files import load_state, save_state
from tf_optim_extras.tfp.solvers import BFGSOptimizer, LBFGSOptimizer

__version__ = "0.3.0"

__all__ = [
    "BFGS",
    "LBFGS",
    "SSBFGS",
    "BFGSOptimizer",
    "Bounds",
    "Covariance",
    "CyclicalLearningRate",
    "ExponentialCyclicalLearningRate",
    "Fit",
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
    "curve_fit",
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

# Pickles and configs name the package, so that no move of a file can break them. The
# last three are not constructed by users, but are returned to them.
for _item in (
    *map(globals().get, __all__),
    CycleMomentum,
    RangeTestResult,
    StoredSchedule,
):
    _item.__module__ = __name__
admit_old_pickles(sys.modules[__name__])
