"""A tensor of signals has no times. Its length can still show that they are not the model's."""

from typing import TYPE_CHECKING

from torch import Tensor

from ..spectral.grid import _is_plain

if TYPE_CHECKING:
    from ...data.records.clock import Clock

FEWEST_TIMES, EVEN = 5, 0.05


def check_rate(clock: "Clock", samples: int, x: Tensor, axis: int) -> None:
    """Refuse a sample for each time of x, if those are evenly closer than the clock's."""
    if x.shape[-2] < max(samples, FEWEST_TIMES) or not x.numel() or not _is_plain(x):
        return
    times = x[(0,) * (x.ndim - 2)][:, axis].double().cpu().unique()
    if len(times) - samples not in (0, 1) or len(times) < FEWEST_TIMES:
        return
    gaps = times.diff()
    gap = float(gaps.mean())
    ends_early = times[-1] < clock.start + (samples - 2) * clock.spacing
    if ends_early and times[0] < clock.start + 1.5 * gap and (gaps - gap).abs().max() < EVEN * gap:
        raise ValueError(
            f"u has a sample for each time of x, and those are {gap:g} apart, but a call takes "
            f"signals {clock.spacing:g} apart; give other rates to mno.predict. If u is on "
            "model.clock, cut it to the samples that x needs"
        )
