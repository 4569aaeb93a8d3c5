"""Trains DeepXDE models. It needs the `deepxde` extra."""

from tf_optim_extras.integrations.deepxde.training import train

__all__ = ["train"]
