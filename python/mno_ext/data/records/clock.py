"""Even times, and interpolation onto them that need not look ahead."""

from typing import NamedTuple

import numpy as np

from mno_ext.data.interpolation import DOUBT, SAME_PLACE

ORDER = 5  # samples in a polynomial
MOST_GAIN = 4.0  # where uneven gaps would magnify errors by more, a line takes its place
SINGLE = 3e-7  # what rounding to float32 does to a count of steps, relative to it
# A signal is not resolved if a gap is this many times both its usual one and the clock's, or if
# the clock's samples miss this share of its variation.
WIDEST_GAP, MOST_MISSED = 4.0, 0.05


class Clock(NamedTuple):
    start: float
    spacing: float

    def times(self, count: int) -> np.ndarray:
        return self.start + self.spacing * np.arange(count)

    def until(self, end: float) -> int:
        """How many of its times there are up to `end`."""
        steps = (end - self.start) / self.spacing
        return int(steps + SAME_PLACE + SINGLE * abs(steps)) + 1

    def holds(self, times: np.ndarray) -> bool:
        """Whether each of `times` is one of its own, but for rounding."""
        steps = (times - self.start) / self.spacing
        return bool((abs(steps - steps.round()) <= SAME_PLACE + SINGLE * abs(steps)).all())


def clock_of(times: np.ndarray) -> Clock:
    """For rising times. If they are uneven, nine in ten of their gaps are no wider than its own."""
    gaps, span = np.diff(times), times[-1] - times[0]
    usual = gaps[gaps < 1.5 * np.median(gaps)].mean()
    clock = Clock(float(times[0]), float(span / np.round(gaps / usual).clip(1).sum()))
    if clock.holds(times):
        return clock
    return Clock(clock.start, float(span / np.ceil(span / np.quantile(gaps, 0.9))))


class Stencil(NamedTuple):
    """For each wanted time, the numbers (N, K) of some given ones, and their weights."""

    numbers: np.ndarray
    weights: np.ndarray
    gaps: np.ndarray  # (N,): the gap that it lies in, or 0 if it was given

    @classmethod
    def of(cls, given: np.ndarray, wanted: np.ndarray, ahead: int, order: int = ORDER) -> "Stencil":
        """It reads `ahead` samples beyond the first at or after each time, and holds the ends."""
        wanted, steps = wanted.clip(given[0], given[-1]), np.diff(given)
        if not len(steps):
            return cls(np.zeros((len(wanted), 1), int), np.ones((len(wanted), 1)), 0 * wanted)
        slack = SAME_PLACE * np.median(steps) + SINGLE * (wanted - given[0])
        last = given.searchsorted(wanted - slack).clip(0, len(given) - 1)
        is_given = abs(given[last] - wanted) <= slack
        if is_given.all():
            return cls(last[:, None], np.ones((len(wanted), 1)), 0 * wanted)
        top = (last + ahead).clip(order - 1 if ahead else 0).clip(max=len(given) - 1)
        index = top[:, None] - np.arange(order)
        used, index = np.where(is_given[:, None], index == last[:, None], index >= 0), index.clip(0)
        weights = _lagrange(given[index], wanted, used)
        wild = abs(weights).sum(1) > MOST_GAIN
        near = used & (index >= last[:, None] - 1) & (index <= last[:, None])
        weights[wild] = _lagrange(given[index], wanted, near)[wild]
        index = np.where(weights == 0, last[:, None], index)  # so that no NaN is read needlessly
        return cls(index, weights, np.where(is_given, 0, steps[(last - 1).clip(0)]))

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """(B, n, F) at the given times to (B, N, F)."""
        if self.numbers.shape[1] == 1:
            return values[:, self.numbers[:, 0]]
        terms = (
            values[:, i] * w[:, None] for i, w in zip(self.numbers.T, self.weights.T, strict=True)
        )
        return sum(terms, next(terms))


def _lagrange(places: np.ndarray, at: np.ndarray, used: np.ndarray) -> np.ndarray:
    weights = used.astype(float)
    for turn in range(1, places.shape[1]):
        others, pair = np.roll(places, turn, 1), used & np.roll(used, turn, 1)
        weights *= np.where(pair, at[:, None] - others, 1) / np.where(pair, places - others, 1)
    return weights


def resampled(
    times: np.ndarray, values: np.ndarray, clock: Clock, count: int, is_held: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Signals (B, n, F) at `count` times of the clock, and (B,): whether that loses much of them.

    No value depends on a sample after the next one, so outputs at the given times stay causal.
    A held signal keeps each value until its next, and so never looks ahead.
    """
    wanted = clock.times(count)
    stencil = Stencil.of(times, wanted, 0)
    found, usual = stencil(values), np.median(np.diff(times)) if len(times) > 1 else 0
    spread = np.maximum(values.std(1), 1e-4 * abs(values).max(1)).max(1)

    def share(errors: np.ndarray) -> np.ndarray:
        return np.sqrt(np.square(errors).mean(1).max(1)) / spread.clip(1e-300)

    if is_held:
        steps = (times - clock.start) / clock.spacing
        ticks = np.ceil(steps - SAME_PLACE - SINGLE * abs(steps))
        found = values[:, (ticks.searchsorted(np.arange(count), "right") - 1).clip(0)]
        if usual >= 0.99 * clock.spacing:  # all that is lost is the wait for the next tick
            waits = (ticks - steps).clip(0)[1:, None] * len(times) / max(1, steps[-1])
            return found, share(np.diff(values, axis=1) * np.sqrt(waits)) > MOST_MISSED

    lost = np.full(len(values), stencil.gaps.max() > WIDEST_GAP * max(usual, clock.spacing))
    lost &= not is_held
    if usual < 0.99 * clock.spacing:  # a held signal is as well described as a smooth one
        inside = (times >= wanted[0]) & (times <= wanted[-1])
        held = wanted.searchsorted(times[inside] + SAME_PLACE * usual) - 1
        backs = Stencil.of(wanted, times[inside], 2)(found), found[:, held]
        lost |= np.minimum(*(share(back - values[:, inside]) for back in backs)) > MOST_MISSED
    elif stencil.gaps.any():
        lost |= share(found - Stencil.of(times, wanted, 2, ORDER + 1)(values)) > DOUBT
    return found, lost
