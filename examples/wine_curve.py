"""Fit a sigmoid to real measurements with no starting values, and plot its band.

The data are scikit-learn's copy of the UCI wine set. In 178 wines, the ratio of the
absorbances at 280 and 315 nm rises with the flavanoids, and then levels off.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_wine

import tf_optim_extras as toe


def sigmoid(x, bottom, top, middle, width):
    return bottom + (top - bottom) / (1 + np.exp((middle - x) / width))


def main(output="wine.png"):
    wines = load_wine()
    columns = dict(zip(wines.feature_names, wines.data.T, strict=True))
    x, y = columns["flavanoids"], columns["od280/od315_of_diluted_wines"]

    fit = toe.curve_fit(sigmoid, x, y)
    print(fit)
    slope = fit.propagate(lambda bottom, top, width: (top - bottom) / (4 * width))
    print("The steepest slope is {:.2f} ± {:.2f}.".format(*slope))
    print(
        "With 95%, the middle is from {:.2f} to {:.2f}.".format(*fit.interval("middle"))
    )
    _, low, high = fit.predict(noise=True)
    print(f"The 95% band for a new wine holds {np.mean((low < y) & (y < high)):.0%}.")

    ax = fit.plot()
    ax.set_ylabel("absorbance at 280 nm over 315 nm")
    ax.figure.axes[-1].set_xlabel("flavanoids")
    ax.figure.savefig(output, dpi=110)
    plt.close(ax.figure)
    return fit


if __name__ == "__main__":
    main()
