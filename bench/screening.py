"""False alarms, misses and the cost of the screen for bad runs, on the tests' kinds of data."""

import itertools
import sys
import time
from pathlib import Path

import numpy as np

from mno_ext.data import Dataset
from mno_ext.data.screening import screen

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from screening_cases import FAULTS, HONEST, PLAIN, spoilt

for runs in (12, 40, 150):
    alarms = [
        bool(screen(Dataset(**make(np.random.default_rng(seed), runs))).samples)
        for make, seed in itertools.product(HONEST.values(), range(100, 120))
    ]
    misses = []
    for make, fault, count in itertools.product(PLAIN.values(), FAULTS, (1, runs // 5)):
        rng = np.random.default_rng(100 + len(misses))
        if FAULTS[fault][0] in (arrays := make(rng, runs)):
            arrays, bad = spoilt(arrays, fault, rng, count)
            misses.append(screen(Dataset(**arrays)).samples != bad)
    print(f"{runs} runs: {sum(alarms)} of {len(alarms)} honest sets stopped, ", end="")
    print(f"{sum(misses)} of {len(misses)} spoilt sets not named exactly")

rng, x = np.random.default_rng(0), np.linspace(0, 1, 8192, dtype="f4")
y = rng.normal(size=(10_000, 3)).astype("f4") @ np.sin(np.arange(1, 4, dtype="f4")[:, None] * x)
data, start = Dataset(u=y[:, ::128], x=x, y=y), time.process_time()
screen(data)
print(f"10,000 x 8,192 values: {time.process_time() - start:.2f} s of processor time")
