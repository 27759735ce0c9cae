"""Properties of even clocks, and of interpolation onto them."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from mno_ext.data.records.clock import Clock, Stencil, clock_of, resampled

quick = settings(max_examples=40, deadline=None, derandomize=True)


@quick
@given(st.integers(0, 99), st.floats(1e-3, 1e3), st.integers(20, 2000))
def test_a_clock_is_found_despite_rounding_and_dropouts(seed, spacing, count):
    kept = np.flatnonzero(np.random.default_rng(seed).random(count) > 0.1)
    clock = clock_of((spacing * kept).astype(np.float32).astype(float))
    assert abs(clock.spacing / spacing - 1) < 1e-5


@quick
@given(st.integers(0, 99), st.floats(0.3, 3), st.floats(0, 0.4))
def test_resampling_is_exact_for_lines_and_reads_no_sample_beyond_the_next(seed, spacing, jitter):
    rng, clock = np.random.default_rng(seed), Clock(0.0, spacing)
    times = np.r_[0, np.arange(1, 30) + rng.uniform(-jitter, jitter, 29)]
    wanted = clock.times(clock.until(times[-1] - 0.01))
    found, lost = resampled(times, (2 * times + 1)[None, :, None], clock, len(wanted))
    assert np.allclose(found.ravel(), 2 * wanted + 1, atol=0.01) and not lost.any()
    assert (Stencil.of(times, wanted, 0).numbers.max(1) <= times.searchsorted(wanted)).all()
