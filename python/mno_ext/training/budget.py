"""How long a run may take."""

import math
import time
from collections.abc import Callable


class Budget:
    """Seconds from now on, or a number of steps."""

    def __init__(self, seconds: float | None, steps: int | None) -> None:
        if (seconds is None) == (steps is None):
            raise ValueError("give seconds or steps, not both")
        if seconds is not None and not 0 < seconds < math.inf:
            raise ValueError(f"seconds must be positive and finite, got {seconds}")
        if steps is not None and not (1 <= steps < math.inf and steps == int(steps)):
            raise ValueError(f"steps must be a positive integer, got {steps}")
        self.seconds = None if seconds is None else float(seconds)
        self.steps = None if steps is None else int(steps)
        self.spent_steps = 0  # by trials before the run
        self.started = time.perf_counter()

    def elapsed(self) -> float:
        return time.perf_counter() - self.started

    def remainder(self, reserve: float, share: float) -> Callable[[int], float]:
        """Maps the steps done to a share that runs from `share` now to 1, `reserve` seconds
        before the end."""
        steps, start = self.steps, self.elapsed()
        if steps is not None:
            return lambda done: done / (steps - self.spent_steps)
        assert self.seconds is not None
        span = max(self.seconds - start - reserve, 1e-9)
        return lambda done: share + (1 - share) * (self.elapsed() - start) / span
