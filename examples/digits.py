"""The data and network that the examples share: scikit-learn's 8×8 digits."""

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split


def load():
    """Return `(x_train, y_train), (x_test, y_test)`: 1,347 and 450 images.

    Each image is a row of 64 pixels in [0, 1]. The split is always the same.
    """
    x, y = load_digits(return_X_y=True)
    x = (x / 16).astype(keras.config.floatx())
    x_train, x_test, y_train, y_test = train_test_split(
        x, y, test_size=0.25, stratify=y, random_state=0
    )
    return (x_train, y_train), (x_test, y_test)


def make_model(seed=0):
    """Return an uncompiled 64-32-10 network that outputs logits."""
    hidden, output = (keras.initializers.GlorotUniform(2 * seed + i) for i in (0, 1))
    return keras.Sequential(
        [
            keras.Input((64,)),
            keras.layers.Dense(32, "tanh", kernel_initializer=hidden),
            keras.layers.Dense(10, kernel_initializer=output),
        ]
    )
