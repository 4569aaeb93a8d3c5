"""Deblurs a picture with L-BFGS, keeping every pixel within [0, 1].

python examples/deblur.py
"""

import argparse
import pathlib

import matplotlib.pyplot as plt
import numpy as np
import tensorflow as tf

import tf_optim_extras as toe

BLUR = 2.5  # The Gaussian's width, in pixels.
NOISE = 0.01


def sharp_picture(side):
    """Draw black text and a grey disc on white."""
    figure = plt.figure(figsize=(1, 1), dpi=side)
    figure.add_artist(plt.Circle((0.72, 0.25), 0.17, color="0.5"))
    figure.text(0.06, 0.94, "Bounds\n0 ≤ x ≤ 1\nL-BFGS", size=11, va="top")
    figure.canvas.draw()
    pixels = np.asarray(figure.canvas.buffer_rgba())[..., 0] / 255
    plt.close(figure)
    return pixels


def blur_matrix(side):
    """Return B, for which B·X·Bᵀ is the picture X blurred."""
    distance = np.subtract.outer(np.arange(side), np.arange(side))
    weights = np.exp(-((distance / BLUR) ** 2) / 2)
    return weights / weights.sum(axis=1, keepdims=True)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--side", type=int, default=192, help="in pixels")
    parser.add_argument("--output", type=pathlib.Path, default="deblurred")
    options = parser.parse_args(argv)

    sharp, blur = sharp_picture(options.side), blur_matrix(options.side)
    noise = np.random.default_rng(0).normal(0, NOISE, sharp.shape)
    seen = blur @ sharp @ blur.T + noise
    x = tf.Variable(seen)

    def loss(seen, blur):
        misfit = blur @ x @ tf.transpose(blur) - seen
        steps = tf.square(x[1:, 1:] - x[:-1, 1:]) + tf.square(x[1:, 1:] - x[1:, :-1])
        return tf.reduce_sum(tf.square(misfit)) + 3e-4 * tf.reduce_sum(steps)

    pictures = {"sharp": sharp, "blurred": seen}
    for name, bounds in {"clipped afterwards": None, "bounded": [(x, 0, 1)]}.items():
        x.assign(seen)
        optimizer = toe.LBFGS(history_size=10, tolerance=1e-6)
        result = toe.minimize(loss, x, optimizer, args=(seen, blur), bounds=bounds)
        pictures[name] = np.clip(x.numpy(), 0, 1)
        print(f"{name}: {result.status} after {result.iterations} iterations")
    print(f"{np.isin(x.numpy(), [0, 1]).mean():.0%} of the pixels lie on a bound.\n")

    options.output.mkdir(exist_ok=True)
    errors = {}
    for name, picture in pictures.items():
        path = options.output / f"{name.replace(' ', '_')}.png"
        plt.imsave(path, picture, cmap="gray", vmin=0, vmax=1)
        errors[name] = np.sqrt(np.mean((picture - sharp) ** 2))
        print(f"{name:<20}root mean square error {errors[name]:.3f}   {path}")
    return errors


if __name__ == "__main__":
    main()
