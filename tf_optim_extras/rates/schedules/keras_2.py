"""Lets the optimizers of Keras 2 (`tf_keras`) take these schedules.

They accept only instances of their own base class. Importing it takes seconds,
so it is added to ours only in a process that has imported it.
"""

import sys


def adopt(base: type) -> None:
    """If Keras 2 is loaded, make `base` and its subclasses its schedules too."""
    legacy = sys.modules.get("tf_keras")
    if not hasattr(legacy, "optimizers"):
        return
    assert legacy is not None
    theirs = legacy.optimizers.schedules.LearningRateSchedule
    if not issubclass(base, theirs):
        base.__bases__ += (theirs,)
        _register(base, legacy.saving.get_custom_objects())


def _register(kind: type, registry: dict[str, type]) -> None:
    package = __name__.partition(".")[0]
    if kind.__module__.partition(".")[0] == package:
        # Its `.h5` files hold the bare name, and its `.keras` files the long one.
        registry[kind.__name__] = registry[f"{package}>{kind.__name__}"] = kind
    subclasses: list[type] = kind.__subclasses__()
    for subclass in subclasses:
        _register(subclass, registry)
