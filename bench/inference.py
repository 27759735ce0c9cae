"""All four models at their default sizes: prediction and a step, against their plain-torch form."""

import argparse

from timing import compare, print_row
from workloads import ALPHA_DIM, U_DIM, WORKLOADS, X_DIM, Workload, make_step

from mno_ext.models import MODELS

JOBS = {
    "one sample at 256 points": (Workload(1, 1, 256, True, (1, 1, 1), 1), False),
    "predict `grid`": (WORKLOADS["grid"], False),
    "predict `small`": (WORKLOADS["small"], False),
    "step on `small`": (WORKLOADS["small"], True),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    print_row("Job", "Model", "mno-ext, ms", "Reference, ms", "Ratio", header=True)
    for job, (workload, train) in JOBS.items():
        data = workload.data(device)
        for kind in MODELS.values():
            model = kind(ALPHA_DIM, U_DIM, X_DIM).to(device)
            times = compare({b: make_step(model, data, train, b) for b in ("auto", "reference")})
            ratio = times["reference"].median / times["auto"].median
            print_row(job, kind.__name__, *times.values(), f"{ratio:.1f}x")


if __name__ == "__main__":
    main()
