"""Where a step's time goes: against points and density, on `small`, and in a default fit."""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest import mock

import torch
from timing import compare, now, print_row
from workloads import WORKLOADS, make_step

import mno_ext as mno
from mno_ext.data.batches import Batches
from mno_ext.ops import libraries
from mno_ext.training import fit_with_history, soap
from mno_ext.training.loop import Trainer

# These budgets get the medium and the large default model.
FIT_SECONDS = 15, 50


def growth() -> None:
    base = WORKLOADS["scattered"]
    model, steps = base.model("cpu"), {}
    for factor in (1, 10):
        data = replace(base, points=factor * base.points).data("cpu")
        steps[f"{factor}x"] = make_step(model, data, True, "native")
    print_row("Points of `scattered`", "Step, ms", header=True)
    for name, timing in compare(steps).items():
        print_row(name, timing)


def sparse_against_dense() -> None:
    base = WORKLOADS["sparse"]
    data = base.data("cpu")
    steps = {
        str(density or "dense"): make_step(
            replace(base, density=density).model("cpu"), data, True, "auto"
        )
        for density in (None, 0.1, 0.03, 0.01, 0.003, 0.001)
    }
    print_row("Density on `sparse`", "Step, ms", header=True)
    for name, timing in compare(steps).items():
        print_row(name, timing)


@contextmanager
def timed(owner: object, name: str, part: str, seconds: dict[str, float]) -> Iterator[None]:
    """Add the time of each call of `owner.name` to `part`. A profiler would slow Python down."""
    function = getattr(owner, name)

    def clocked(*arguments: object) -> object:
        start = now()
        result = function(*arguments)
        seconds[part] += now() - start
        return result

    with mock.patch.object(owner, name, clocked):
        yield


def small_step() -> None:
    workload, library = WORKLOADS["small"], libraries.library(torch.device("cpu"))
    step = make_step(workload.model("cpu"), workload.data("cpu"), True, "auto")
    parts = {"points": "Point stage", "samples": "Sample stage", "samples_backward": "Sample stage"}
    rounds = []
    for _ in range(31):
        seconds: dict[str, float] = defaultdict(float)
        with ExitStack() as stack:
            for name, part in parts.items():
                stack.enter_context(timed(library, name, part, seconds))
            start = now()
            step()
            seconds["Python and autograd"] = now() - start - sum(seconds.values())
        rounds.append(seconds)
    print_row("Part of a step on `small`", "ms", header=True)
    for part in rounds[0]:
        print_row(part, f"{1e3 * statistics.median(each[part] for each in rounds):.1f}")


def fit_shares() -> None:
    data = mno.problems.generate("conservation", tasks=100, inputs=25, seed=0)
    library = libraries.library(torch.device("cpu"))
    parts = {
        "The two stages' kernels": (library, "samples", "samples_backward", "points"),
        "The optimiser's kernel": (library, "soap"),
        "New bases": (soap._Stack, "refresh_bases"),
        "Batches": (Batches, "draw"),
    }
    print_row("Fit, s", "Step, ms", *parts, "The rest", header=True)
    for budget in FIT_SECONDS:
        seconds: dict[str, float] = defaultdict(float)
        with ExitStack() as stack:
            for part, (owner, *names) in parts.items():
                for name in names:
                    stack.enter_context(timed(owner, str(name), part, seconds))
            stack.enter_context(timed(Trainer, "run", "loop", seconds))
            _, history = fit_with_history(data, seconds=budget, progress=False)
        shares = [seconds[part] / seconds["loop"] for part in parts]
        step = f"{1e3 * seconds['loop'] / history.records[-1].step:.1f}"
        print_row(budget, step, *(f"{share:.0%}" for share in [*shares, 1 - sum(shares)]))


if __name__ == "__main__":
    tables = {
        each.__name__: each for each in (growth, sparse_against_dense, small_step, fit_shares)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", nargs="?", choices=tables, help="default: all")
    chosen = parser.parse_args().table
    for table in [tables[chosen]] if chosen else tables.values():
        table()
        print()
