"""Timing of rival functions, alternated in one process."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

Step = Callable[[], object]


class Timing(NamedTuple):
    median: float  # seconds a call
    spread: float  # the interquartile range of the rounds, as a share of the median

    def __str__(self) -> str:
        return f"{self.median * 1e3:.3g} ± {self.spread:.0%}"


def now() -> float:
    """Seconds. On one thread of a CPU they are processor time, which other programs barely move.

    Several threads need the wall clock, and so a quiet machine.
    """
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    elif torch.get_num_threads() == 1:
        return time.process_time()
    return time.perf_counter()


def _seconds(step: Step, calls: int) -> float:
    start = now()
    for _ in range(calls):
        step()
    return (now() - start) / calls


def compare(steps: dict[str, Step], rounds: int = 9, seconds: float = 0.05) -> dict[str, Timing]:
    """In each round, every step in turn is repeated for about `seconds`."""
    calls = {}
    for name, step in steps.items():
        _seconds(step, 2)
        calls[name] = max(1, round(seconds / _seconds(step, 1)))
    found = [{name: _seconds(steps[name], calls[name]) for name in steps} for _ in range(rounds)]
    timings = {}
    for name in steps:
        low, median, high = statistics.quantiles([each[name] for each in found], n=4)
        timings[name] = Timing(median, (high - low) / median)
    return timings


def graphed(step: Step) -> Step:
    """`step` as the replay of a CUDA graph."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def print_row(*cells: object, header: bool = False) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    if header:
        print("|" + "---|" * len(cells))
