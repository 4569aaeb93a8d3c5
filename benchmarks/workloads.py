"""The problems, as seeded NumPy arrays that every framework starts from.

fit     a 2-32-32-1 tanh network, mean squared error to sin(3a)·cos(2b)
pinn    a 2-20-20-20-1 tanh network, mean squared residual of Burgers' equation;
        every framework takes its derivatives by nested reverse mode
big     ½ Σ dᵢxᵢ², with d log-spaced from 1 to 1e4
image   a blurred, noisy square picture, restored within [0, 1]
update  the optimizer's step alone, on 4.2 million float32 weights
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

VISCOSITY = 0.01 / np.pi


class Workload(NamedTuple):
    name: str
    #: For a network: kernel, bias, kernel, bias and so on.
    weights: list[np.ndarray]
    data: tuple[np.ndarray, ...]
    history: int
    bounds: tuple[float, float] | None = None

    def flat(self) -> np.ndarray:
        return np.concatenate([w.ravel() for w in self.weights])

    def restarted(self, seed: int) -> "Workload":
        """Return a network's workload with other starting weights."""
        widths = len(self.weights[0]), *(bias.size for bias in self.weights[1::2])
        return self._replace(weights=_network(np.random.default_rng(seed), *widths))

    def unflatten(self, vector, reshape):
        """Slice any framework's flat vector into the shapes of the weights."""
        ends = itertools.accumulate(w.size for w in self.weights)
        return [
            reshape(vector[end - w.size : end], w.shape)
            for w, end in zip(self.weights, ends, strict=True)
        ]


def make(name: str, size: int | None = None) -> Workload:
    """Return a workload. `size` replaces its rows, or the parameters of "big"."""
    rng = np.random.default_rng(0)
    if name == "fit":
        weights = _network(rng, 2, 32, 32, 1)
        x = rng.uniform(-1, 1, (size or 256, 2))
        y = np.sin(3 * x[:, :1]) * np.cos(2 * x[:, 1:])
        return Workload(name, weights, (x, y), history=20)
    if name == "pinn":
        weights, shape = _network(rng, 2, 20, 20, 20, 1), (size or 2000, 1)
        data = rng.uniform(-1, 1, shape), rng.uniform(0, 1, shape)
        return Workload(name, weights, data, history=50)
    if name == "big":
        scales = np.logspace(0, 4, size or 10**6)
        return Workload(name, [np.ones_like(scales)], (scales,), history=10)
    if name == "image":
        side = math.isqrt(size or 10**6)
        u, v = np.ogrid[:side, :side]
        waves = np.sin(u / 7 + 3 * np.sin(v / 23)) + np.sin(v * u / 9000)
        seen = blurred(np.clip(0.5 + 2 * waves, 0, 1))
        seen += 0.02 * rng.standard_normal(seen.shape)
        start = np.full((side, side), 0.5)
        return Workload(name, [start], (seen,), history=10, bounds=(0, 1))
    raise ValueError(f"Unknown workload {name!r}: choose fit, pinn, big or image.")


def blurred(image):
    """Average an array or a tensor over windows of 3 × 3 pixels."""
    image = image[:-2] + image[1:-1] + image[2:]
    return (image[:, :-2] + image[:, 1:-1] + image[:, 2:]) / 9


def _network(rng, *widths):
    weights = []
    for n_in, n_out in itertools.pairwise(widths):
        limit = np.sqrt(6 / (n_in + n_out))
        weights += [rng.uniform(-limit, limit, (n_in, n_out)), np.zeros(n_out)]
    return weights


def update_gradients() -> list[list[np.ndarray]]:
    """Three sets of gradients. Used in turn, their signs both hold and flip."""
    rng, shapes = np.random.default_rng(0), [(512, 512), (512,)] * 16
    return [[rng.standard_normal(s, np.float32) for s in shapes] for _ in range(3)]


#: Kovasznay's flow: its Reynolds number, its domain, and the points in and around it.
REYNOLDS, FLOW_BOX, FLOW_POINTS = 40.0, ((-0.5, 1.0), (-0.5, 1.5)), (400, 100)


def flow(points: np.ndarray) -> np.ndarray:
    """Return the exact velocities."""
    rate = REYNOLDS / 2 - np.hypot(REYNOLDS / 2, 2 * np.pi)
    size, angle = np.exp(rate * points[:, 0]), 2 * np.pi * points[:, 1]
    return np.c_[1 - size * np.cos(angle), rate / (2 * np.pi) * size * np.sin(angle)]


def flow_points(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Draw points inside the domain, and on its four sides."""
    inside, edge = (rng.uniform(*np.transpose(FLOW_BOX), (n, 2)) for n in FLOW_POINTS)
    axis, end = rng.integers(2, size=(2, len(edge)))
    edge[np.arange(len(edge)), axis] = np.array(FLOW_BOX)[axis, end]
    return inside, edge


def flow_error(velocities: Callable[[np.ndarray], np.ndarray]) -> float:
    """Return the relative L2 error of a function, on 5,000 points."""
    points = np.random.default_rng(1).uniform(*np.transpose(FLOW_BOX), (5000, 2))
    miss = np.asarray(velocities(points)) - flow(points)
    return float(np.sqrt(np.sum(miss**2) / np.sum(flow(points) ** 2)))
