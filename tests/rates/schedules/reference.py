"""The schedules' formulas in exact fractions."""

import decimal
from fractions import Fraction


def cyclical(step, low, high, up, down=None, scale=lambda cycle, step: 1):
    up = Fraction(up)
    down = up if down is None else Fraction(down)
    finished, phase = divmod(Fraction(step), up + down)
    height = phase / up if phase <= up else 1 - (phase - up) / down
    amplitude = (Fraction(high) - Fraction(low)) * Fraction(scale(finished + 1, step))
    return float(Fraction(low) + amplitude * height)


def power(base, exponent):
    """`base ** exponent` to 50 digits, where a fraction would fill the memory."""
    with decimal.localcontext(prec=50, Emin=-400):
        return Fraction(decimal.Decimal(base) ** int(exponent))
