"""Map a fluorescence lifetime over a simulated image: one fit for each pixel."""

import argparse
import time

import matplotlib.pyplot as plt
import numpy as np

import tf_optim_extras as toe


def decay(t, height, lifetime, floor):
    return height * np.exp(-t / lifetime) + floor


def measure(side):
    """Return the times, the photons in each pixel at those, and the true lifetimes."""
    across, down = np.mgrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j]
    nucleus = np.hypot(across - 0.2, down + 0.1) < 0.35
    lifetimes = np.where(nucleus, 1.2e-9, 2.5e-9 + 0.5e-9 * across)
    heights = 100 + 900 * np.exp(-(across**2 + down**2))
    t = np.linspace(0, 12e-9, 128)
    expected = decay(t, heights[..., None], lifetimes[..., None], 20)
    return t, np.random.default_rng(0).poisson(expected), lifetimes


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=128)
    parser.add_argument("--output", default="lifetimes.png")
    options = parser.parse_args(argv)
    t, photons, lifetimes = measure(options.side)

    began = time.perf_counter()
    rough = toe.curve_fit(decay, t, photons)
    # A count's variance is its mean. The count itself in its place would bias the fit.
    sigma = np.sqrt(np.maximum(rough.predict()[0], 1))
    fit = toe.curve_fit(decay, t, photons, rough.values, sigma, absolute_sigma=True)
    print(f"{fit}\nBoth rounds took {time.perf_counter() - began:.1f} s.")

    found, errors = fit.values["lifetime"], fit.errors["lifetime"]
    misses = (found - lifetimes) / errors
    maps = {"lifetime, ns": found * 1e9, "its error, ns": errors * 1e9}
    maps["(fit − truth) / error"] = misses
    figure, axes = plt.subplots(1, 3, figsize=(12, 3.4), layout="constrained")
    for ax, (title, image) in zip(axes, maps.items(), strict=True):
        figure.colorbar(ax.imshow(image), ax=ax)
        ax.set(title=title, xticks=[], yticks=[])
    figure.savefig(options.output, dpi=110)
    plt.close(figure)
    return misses


if __name__ == "__main__":
    main()
