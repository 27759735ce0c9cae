"""Predictions against the plain-torch form of the same model.

`loop` calls fitted models for one sample at a time, as an optimiser or a sampler does. `batches`
times the four separable models at their default sizes.
"""

import argparse
from functools import partial

import torch
from timing import compare, print_row
from workloads import ALPHA_DIM, U_DIM, WORKLOADS, X_DIM, make_step

import mno_ext as mno
from mno_ext.models import MODELS
from mno_ext.training import defaults

# What 30 s on the whole of `conservation` give.
MODAL = {"width": 160, "depth": 3, "modes": 128}
JOBS = {
    "predict `grid`": (WORKLOADS["grid"], False),
    "predict `small`": (WORKLOADS["small"], False),
    "step on `small`": (WORKLOADS["small"], True),
}


def fitted_models() -> dict[str, mno.Surrogate]:
    """What `fit` makes of `conservation`. A call takes as long after few steps as after many."""
    many = mno.problems.generate("conservation", tasks=40, inputs=12, seed=0)
    few = mno.problems.generate("conservation", tasks=40, inputs=1, seed=0)
    sizes = {"Small": defaults.SMALL, "Medium": defaults.MEDIUM, "Large": defaults.LARGE}
    models = {}
    for name, size in sizes.items():
        model = defaults.new_model("separable", many, torch.arange(len(many)), {}, size)
        models[f"{name} network"] = mno.fit(many, model, steps=20, progress=False)
    models["Modal"] = mno.fit(many, "modal", steps=20, progress=False, **MODAL)
    models["Kernel"] = mno.fit(few, "kernel", steps=20, progress=False)
    models["Kernel and medium network"] = mno.Mean([models["Kernel"], models["Medium network"]])
    return models


def loop() -> None:
    new = mno.problems.generate("conservation", tasks=1, inputs=1, seed=1)
    alpha, u = new.alpha.double().flatten(), new.u.double().flatten()
    nodes, between = new.x[::32].double(), 2 * torch.rand(256, 2, dtype=torch.float64)

    def reference(model: mno.Surrogate) -> None:
        with mno.backend("reference"):
            model(alpha, u, nodes)

    def moving(model: mno.Surrogate) -> None:
        model(alpha, u, 2 * torch.rand_like(between))

    titles = "Nodes", "Between", "`at`, nodes", "`at`, between", "New points", "Reference"
    print_row("Model, ms", *titles, header=True)
    for name, model in fitted_models().items():
        steps = [partial(model, alpha, u, x) for x in (nodes, between)]
        steps += [partial(model.at(x), alpha, u) for x in (nodes, between)]
        steps += [partial(moving, model), partial(reference, model)]
        with torch.no_grad():  # one after another, since new points would push out the kept ones
            print_row(name, *(compare({name: step}, seconds=0.02)[name] for step in steps))


def batches(device: str) -> None:
    print_row("Job", "Model", "mno-ext, ms", "Reference, ms", "Ratio", header=True)
    for job, (workload, train) in JOBS.items():
        data = workload.data(device)
        for kind in MODELS.values():
            model = kind(ALPHA_DIM, U_DIM, X_DIM).to(device)
            times = compare({b: make_step(model, data, train, b) for b in ("auto", "reference")})
            ratio = times["reference"].median / times["auto"].median
            print_row(job, kind.__name__, *times.values(), f"{ratio:.1f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", nargs="?", choices=("loop", "batches"), help="default: both")
    parser.add_argument("--device", default="cpu", help="for `batches`")
    options = parser.parse_args()
    if options.table != "batches":
        loop()
        print()
    if options.table != "loop":
        batches(options.device)


if __name__ == "__main__":
    main()
