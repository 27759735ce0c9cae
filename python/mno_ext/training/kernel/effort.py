"""How much tuning fits in the time. Costs are modelled, so that a fit can repeat bit for bit."""

import math
import time
from typing import NamedTuple

# The kernels that are averaged, in the order in which a larger budget adds them.
MEMBERS = ("plain", "blended", "product", "by mode")
# Runs that tuning sees, and members: from the most thorough plan to the least.
PLANS = (
    (640, 4), (640, 3), (400, 4), (400, 3), (400, 2), (256, 4), (256, 3), (256, 2), (160, 3),
    (160, 2), (160, 1), (96, 1), (48, 1),
)  # fmt: skip
EVALUATIONS, WARM_EVALUATIONS = 100, 30  # the most in a search; about half are used
TRIAL_ROWS, TRIAL_EVALUATIONS = 160, 30  # for choosing a channel's scale
MODE_GROUPS = (1, 2, 3, 5, 9)  # the modes at which a new kernel starts, after the size
MOST_FACTORS, MOST_CHANNELS = 16, 8  # with more channels, all share their kernels
MOST_RUNS, FEWEST_RUNS = 4000, 256
MOST_VALUES = 1 << 25  # of y, unless that would leave fewer runs
VALUE_SECONDS = 2.5e-7  # to scale one value of y, and find its part in the modes
TRANSFER_SECONDS = 1e-5  # to move one value between meshes


def evaluation_seconds(rows: int, factors: int = 1, columns: int = 0) -> float:
    """Of the likelihood and its gradient, on one core."""
    return 1.5e-3 + rows**2 * (4e-8 + factors * (6e-8 + 2e-10 * columns)) + 6e-11 * rows**3


def solving_seconds(rows: int, factors: int = 1) -> float:
    return 1e-3 + rows**2 * (3e-8 + 4e-8 * factors) + 9e-11 * rows**3


def affordable_runs(seconds: float, values: int, channels: int) -> int:
    """For runs with so many `values` each."""
    terms = 2 * (channels if channels <= MOST_CHANNELS else 1)
    count = min(MOST_RUNS, MOST_VALUES // values)
    while (
        count > FEWEST_RUNS
        and terms * solving_seconds(count) + VALUE_SECONDS * count * values > 0.5 * seconds
    ):
        count = int(0.9 * count)
    return max(count, FEWEST_RUNS)


class Plan(NamedTuple):
    rows: int
    members: tuple[str, ...]
    is_pooled: bool  # whether the channels share their kernels
    evaluations: int
    seconds: float


def choose_plan(seconds: float, runs: int, rounds: int, shape: tuple[int, int, int, int]) -> Plan:
    """The most thorough one that fits. `shape` counts groups, features, modes and channels."""
    groups, columns, modes, channels = shape
    useless = {
        "blended": columns < 2,
        "product": not 1 < groups <= MOST_FACTORS,
        "by mode": modes < 2,
    }
    splits = 1 + sum(first < modes for first in MODE_GROUPS)

    def plan(rows: int, count: int, is_pooled: bool, evaluations: int = EVALUATIONS) -> Plan:
        members = tuple(name for name in MEMBERS[:count] if not useless.get(name))
        rows, total = min(rows, runs), 0.0
        for name in members:
            factors = groups + 1 if name == "product" else 1
            terms, calls = (splits, WARM_EVALUATIONS) if name == "by mode" else (1, evaluations / 2)
            search = calls * evaluation_seconds(rows, factors, columns)
            total += terms * rounds * (search + solving_seconds(runs, factors))
        return Plan(rows, members, is_pooled, evaluations, total * (1 if is_pooled else channels))

    plans = [plan(*each, is_pooled=channels > MOST_CHANNELS) for each in PLANS]
    plans[-2:] = [plan(96, 1, channels > MOST_CHANNELS), plan(96, 1, True), plan(64, 1, True, 40)]
    return next((each for each in plans if each.seconds <= seconds), plan(48, 1, True, 20))


class Clock:
    """Shares out the time before a deadline, where a machine is slower than the model of costs."""

    def __init__(self, deadline: float = math.inf, rounds: int = 1) -> None:
        self.deadline, self.rounds = deadline, rounds

    def next_round(self) -> float:
        """The deadline of the next of equal rounds."""
        now, self.rounds = time.perf_counter(), self.rounds - 1
        return now + (self.deadline - now) / (1 + max(0, self.rounds))
