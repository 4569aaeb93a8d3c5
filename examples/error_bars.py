"""Fit two models to real measurements, and print the values with their errors.

The data are scikit-learn's copy of the Wisconsin diagnostic breast cancer set: the
mean shape of the cell nuclei in each of 569 biopsies. No column is standardised.
"""

import numpy as np
import tensorflow as tf
from sklearn.datasets import load_breast_cancer

import tf_optim_extras as toe

FEATURES = ["mean radius", "mean texture", "mean smoothness"]


def power_law(radius, area):
    """Fit area = factor·radius^power. Circles would give π and 2."""
    unknowns = {
        "factor": tf.Variable(1.0, dtype="float64"),
        "power": tf.Variable(1.0, dtype="float64"),
    }

    def misfit(radius, area):
        # The scatter grows with the area, so the residuals are relative.
        return unknowns["factor"] * radius ** unknowns["power"] / area - 1

    print(toe.least_squares(misfit, unknowns, args=(radius, area)).message)
    return toe.covariance(misfit, unknowns, kind="residuals", args=(radius, area))


def logistic_regression(columns, malignant):
    """Fit the log odds of malignancy, as a constant plus a slope for each column."""
    unknowns = {
        name: tf.Variable(0.0, dtype="float64") for name in ["constant", *columns]
    }

    def negative_log_likelihood(columns, malignant):
        z = unknowns["constant"] + sum(unknowns[k] * x for k, x in columns.items())
        return tf.reduce_sum(tf.nn.softplus(z) - malignant * z)

    args = columns, malignant
    print(toe.minimize(negative_log_likelihood, unknowns, args=args).message)
    return toe.covariance(
        negative_log_likelihood, unknowns, kind="likelihood", args=args
    )


def main():
    data = load_breast_cancer()
    columns = dict(zip(data.feature_names.tolist(), data.data.T, strict=True))

    print("area = factor·radius^power")
    shape = power_law(columns["mean radius"], columns["mean area"])
    print(shape)
    print(f"The areas scatter by {shape.noise:.1%} about the curve.")
    print(f"The two errors have a correlation of {shape.correlation[0, 1]:.3f}.")

    print("\nlog odds of malignancy")
    malignant = np.where(data.target_names[data.target] == "malignant", 1.0, 0.0)
    odds = logistic_regression({name: columns[name] for name in FEATURES}, malignant)
    print(odds)
    return shape, odds


if __name__ == "__main__":
    main()
