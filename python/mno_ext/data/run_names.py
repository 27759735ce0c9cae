"""Name samples as their author knows them, and the choice of what to do with bad ones."""

from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np

from mno_ext.schema import Schema

BadRuns = Literal["stop", "drop", "keep"]
BAD_RUNS: tuple[BadRuns, ...] = get_args(BadRuns)
# Messages list no more samples than this.
MAX_LISTED = 12


def check_bad_runs(choice: object) -> None:
    if choice not in BAD_RUNS:
        raise ValueError(f"bad_runs must be one of {', '.join(BAD_RUNS)}, got {choice!r}")


def run_name(schema: Schema, sample_shape: Sequence[int], sample: int) -> str:
    """Such as `47 (file case_047.csv)` or `47 (task 4, input 7)`."""
    parts = []
    if len(sample_shape) == 2:
        parts.append("task {}, input {}".format(*divmod(sample, sample_shape[1])))
    for heading, names in schema.samples.items():
        ends = np.cumsum([count for _, count in names])
        if (place := int(ends.searchsorted(sample, "right"))) < len(names):
            name, count = names[place]
            within = f", its sample {sample - ends[place] + count}" * (count > 1)
            parts.append(f"{heading} {name}{within}")
    return f"{sample} ({', '.join(parts)})" if parts else str(sample)


def run_names(schema: Schema, sample_shape: Sequence[int], samples: Sequence[int]) -> str:
    """Such as `samples 3, 50 and 77`, or `samples 90 to 99`."""
    names = [run_name(schema, sample_shape, int(sample)) for sample in samples[:MAX_LISTED]]
    if len(samples) == 1:
        return f"sample {names[0]}"
    if len(samples) > 3 and samples[-1] - samples[0] + 1 == len(samples):
        return f"samples {names[0]} to {run_name(schema, sample_shape, int(samples[-1]))}"
    last = f"{len(samples) - len(names)} more" if len(samples) > len(names) else names.pop()
    return f"samples {', '.join(names)} and {last}"
