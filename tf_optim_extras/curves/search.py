"""The search for starting values.

A round draws thousands of points, solves for their affine unknowns, and gives the best
of them a few steps and the best of those many. Later rounds change parts of the best
points so far, which finds several peaks or rates one at a time.
"""

import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_optim_extras._types import Nest
from tf_optim_extras.curves import affine
from tf_optim_extras.curves.descent import descend
from tf_optim_extras.curves.draws import Draws, variables_of
from tf_optim_extras.curves.model import Curves, squares
from tf_optim_extras.curves.symmetries import plainest
from tf_optim_extras.gauss_newton.lockstep import Ends
from tf_optim_extras.gauss_newton.solver import loss_rounding

_DRAWS = 4096
# How many draws take a few steps, and how many of those then take many.
_BRIEF_POINTS, _LONG_POINTS = 192, 16
_BRIEF, _LONG = 12, 80
# A function that takes one point at a time gets this many times fewer.
_THRIFT = 8
# The most rounds, and those without a gain that end it if the residuals show a pattern.
_ROUNDS, _PATIENCE = 16, 6
# More data than this are searched on a sample.
_MOST_POINTS = 600
#: A `pattern` that noise seldom shows.
UNLIKE_NOISE = 3.0


class Findings(NamedTuple):
    """What a search has found."""

    points: np.ndarray  # As rows, the best first. There are none if all failed.
    affine: list[int]


def search(
    curves: Curves, start: np.ndarray, hints: np.ndarray, random: np.random.Generator
) -> Findings:
    """Search for the unknowns of one fit that are NaN in `start`. The rest are held."""
    is_open = np.isnan(start)
    low, high = (np.where(is_open, side, start) for side in (curves.low, curves.high))
    curves = curves._replace(low=low, high=high)
    draws = Draws(curves, curves.y[0].astype(float), hints, random)
    probes = np.where(is_open, draws(256), start)
    whole = curves.impatient(probes[:32])
    curves = _sampled(whole, probes[:8], random)
    is_quick = curves.function.batch(curves.x, probes[:32], curves.own_x) is not None
    thrift = 1 if is_quick else _THRIFT
    linear = affine.find(curves, probes[: 256 // thrift], np.flatnonzero(is_open))
    varies = is_open & ~np.isin(np.arange(len(start)), linear)
    best, values, idle = np.zeros((0, len(start))), np.zeros(0), 0
    exact = curves.function.epsilon * squares(curves.centred()[0])
    for number in range(_ROUNDS):
        points = np.where(
            is_open, draws(_DRAWS // thrift if varies.any() else 1), start
        )
        if len(best):
            changed = len(points) * 3 // 4
            points[:changed] = mutated(best, points[:changed], varies, random)
        points = np.clip(points, low, high)
        points, losses = _improved(curves, points, linear, thrift, random)
        has_gained = losses.min(initial=np.inf) < 0.999 * values.min(initial=np.inf)
        best, values = _distinct(np.r_[best, points], np.r_[values, losses])
        if not len(best):
            continue
        idle = 0 if has_gained else idle + 1
        has_pattern = pattern(curves, best[:1])[0] > UNLIKE_NOISE / 2
        if values[0] <= exact or idle >= (_PATIENCE if has_pattern else 1 + is_quick):
            break
        signal = curves.y[0] if number % 2 else -curves.misfits(best[:1])[0]
        draws = Draws(curves, signal.astype(float), hints, random)
    if len(best) and curves is not whole:
        ends = descend(whole, best[:4], _BRIEF)
        best, values = _distinct(ends.point.T, _scores(whole, ends))
    if len(best):
        best[0] = plainest(curves, best, linear, varies, _BRIEF * is_quick)
    return Findings(best, linear)


def mutated(
    parents: np.ndarray,
    drawn: np.ndarray,
    varies: np.ndarray,
    random: np.random.Generator,
) -> np.ndarray:
    """Return parents, mostly the first, in which some unknowns take drawn values."""
    chosen = np.minimum(random.geometric(0.4, len(drawn)), len(parents)) - 1
    order = np.cumsum(varies) - 1
    # The unknowns of one term tend to be neighbours in the signature.
    first = random.integers(0, max(varies.sum(), 1), (len(drawn), 1))
    is_new = (first <= order) & (order < first + random.integers(1, 4, first.shape))
    is_new |= random.uniform(size=drawn.shape) < 0.3 / max(varies.sum(), 1)
    factors = 3 ** random.normal(size=drawn.shape)
    factors *= random.choice([1, 1, 1, -1], drawn.shape)
    is_near = random.uniform(size=first.shape) < 0.25
    drawn = np.where(is_near, factors * parents[chosen], drawn)
    return np.where(is_new & varies, drawn, parents[chosen])


def pattern(curves: Curves, points: np.ndarray) -> np.ndarray:
    """Return the correlation of neighbouring residuals, in its standard deviations."""
    residuals, x = curves.residuals(points), variables_of(curves.take([0]))
    parts = residuals.reshape(len(points), -1, 1 + curves.function.is_complex)
    if len(x) == 1 and len(x[0]) == parts.shape[1] and not curves.own_x:
        parts = parts[:, np.argsort(x[0], kind="stable")]
    products = np.einsum("ijk,ijk->i", parts[:, 1:], parts[:, :-1])
    return np.nan_to_num(products / squares(residuals) * np.sqrt(curves.rows))


def _improved(
    curves: Curves,
    points: np.ndarray,
    linear: list[int],
    thrift: int,
    random: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    points, values = affine.solved(curves, points, linear)
    first, second = _BRIEF_POINTS // thrift, max(_LONG_POINTS // thrift, 3)
    points = _distinct(points, values, 4 * first)[0]
    if not len(points):
        return points, np.zeros(0)
    # The very best draws are often all in one valley.
    points[first // 2 :] = random.permutation(points[first // 2 :])
    ends = descend(curves, points[:first], _BRIEF, retries=0)
    ends = descend(curves, ends.point.T, 0)  # For true norms.
    points = _distinct(ends.point.T, _scores(curves, ends), second)[0]
    if len(points):
        ends = descend(curves, points, _LONG)
    return ends.point.T, _scores(curves, ends)


def _distinct(
    points: np.ndarray, values: np.ndarray, count: int = 8
) -> tuple[np.ndarray, np.ndarray]:
    """Return the lowest points, but only one of those with the same loss."""
    order = np.argsort(values)[: np.isfinite(values).sum()]
    is_new = np.diff(values[order], prepend=-np.inf) > 1e-5 * values[order]
    return points[order[is_new][:count]], values[order[is_new][:count]]


def _scores(curves: Curves, ends: Ends) -> np.ndarray:
    """Return χ² at its worst. A huge frequency could fit noise with its rounding."""
    at = ends.value, ends.norms, ends.point
    return ends.value + 1e3 * loss_rounding(*at, curves.rows, curves.function.epsilon)


def _sampled(curves: Curves, probes: np.ndarray, random: np.random.Generator) -> Curves:
    """Return the fit on fewer points, if there are many and each stands by itself."""
    function, every = curves.function, 1 + curves.function.is_complex
    count = function.size // every
    if count <= _MOST_POINTS or curves.whitener is not None:
        return curves
    # Points that stand out are drawn more often, and then count for less.
    power = squares(curves.centred().reshape(count, every))
    chances = np.minimum(
        (1 + power / (power.mean() or 1)) * _MOST_POINTS / 2 / count, 1
    )
    kept = np.flatnonzero(random.uniform(size=count) < chances)
    rows = (every * kept[:, None] + np.arange(every)).ravel()
    weights = np.broadcast_to(curves.weights, curves.y.shape)[:, rows]
    sample = curves._replace(
        function=function._replace(shape=(len(kept),)),
        x=tf.nest.map_structure(lambda x: _at(x, function.shape, kept), curves.x),
        y=curves.y[:, rows],
        weights=weights / np.sqrt(np.repeat(chances[kept], every)),
    )
    found, wanted = sample.misfits(probes), curves.misfits(probes)[:, rows]
    agrees = np.allclose(found, wanted, function.epsilon**0.5, 0, equal_nan=True)
    return sample if agrees and np.isfinite(wanted).any() else curves


def _at(x: Nest, shape: tuple[int, ...], kept: np.ndarray) -> Nest:
    if not isinstance(x, np.ndarray) or not x.size or x.size % math.prod(shape):
        return x
    if x.ndim > 1 and len(x) == math.prod(shape):
        return x[kept]
    rows = x.reshape(-1, math.prod(shape))[:, kept]
    return rows if len(rows) > 1 or x.ndim > len(shape) else rows[0]
