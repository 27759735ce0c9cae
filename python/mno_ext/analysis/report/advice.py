"""Whether a model that took time for any coordinate would do better with steps in time."""

from dataclasses import replace

import torch

from mno_ext.data import Dataset
from mno_ext.data.subsets import random_part
from mno_ext.schema import is_time
from mno_ext.training.rollout.records import find_places, read_frames, read_time
from mno_ext.training.rollout.start import blocks, find_start, start_slack

# Below this error nothing needs mending, and with fewer times there is little to step through.
GOOD_ENOUGH, FEWEST_TIMES = 0.005, 5
LOOKED_SAMPLES = 16


def time_advice(data: Dataset, error: float) -> str | None:
    """A sentence, if a coordinate is named like time and u holds a signal or the first state."""
    names = [name for name in data.schema.columns("x") if is_time(name)]
    if not (names and data.u is not None and error > GOOD_ENOUGH):
        return None
    samples = random_part(data.counted_samples(), LOOKED_SAMPLES)
    rows = data.take(samples)
    try:
        some = Dataset(**rows._asdict(), schema=replace(data.schema, samples={}))
        reading = read_time(some, names[0])
        places = find_places(reading.data, reading.axis, numbers := torch.arange(len(samples)))
        frames = read_frames(reading.data, reading.axis, reading.clock, places, numbers).double()
    except ValueError:  # it could not be stepped through
        return None
    reason, first, u = "a signal", frames[:, 0].nan_to_num(), rows.columns("u").double()
    if not any(after for _, after in reading.layout):
        candidates = list(blocks([span for _, span in data.schema.spans("u")], len(places)))
        start = find_start(u, first, start_slack(frames).nan_to_num(), candidates, 0)[0]
        reason = "the first state" if start["weights"].any() else ""
    if not reason or frames.shape[1] < FEWEST_TIMES:
        return None
    return (
        f"The outputs run along {names[0]}, and u holds {reason}. If the system is causal and the "
        f"same at all times, --time {names[0]} will probably be more accurate, and can predict "
        "longer records."
    )
