"""Where a step's time goes: against points and density, and as shares of a default fit."""

import cProfile
import pstats
from dataclasses import replace

from timing import compare, print_row
from workloads import WORKLOADS, make_step

import mno_ext as mno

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
        for density in (None, 0.03, 0.01, 0.003, 0.001)
    }
    print_row("Density on `sparse`", "Step, ms", header=True)
    for name, timing in compare(steps).items():
        print_row(name, timing)


def fit_shares() -> None:
    data = mno.problems.generate("conservation", tasks=100, inputs=25, seed=0)
    print_row("Fit, s", "The two stages", "The optimiser's products", "The rest", header=True)
    for seconds in FIT_SECONDS:
        with cProfile.Profile() as profile:
            mno.fit(data, seconds=seconds, progress=False)
        found = pstats.Stats(profile).get_stats_profile()
        kernels = {n: f.tottime for n, f in found.func_profiles.items() if "mno_ext._cpu" in n}
        products = sum(time for name, time in kernels.items() if "matmul" in name)
        stages = sum(kernels.values()) - products
        parts = stages, products, found.total_tt - stages - products
        print_row(seconds, *(f"{part / found.total_tt:.0%}" for part in parts))


if __name__ == "__main__":
    for table in (growth, sparse_against_dense, fit_shares):
        table()
        print()
