"""Looks for shapes at which the kernels, or the choice that "auto" makes, lose to the reference.

Each row changes one or two sizes of a base shape, and gives the speed-up over the reference.
"""

import argparse
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from timing import Step, compare, print_row
from workloads import Workload, make_step

from mno_ext.ops import choice

BASE = Workload(8, 8, 128, False, (16, 32, 32), 64)
CHANGES: list[dict[str, Any]] = [
    {},
    *({"width": width} for width in (1, 17, 65, 128, 256, 440, 1024)),
    *({"depth": depth} for depth in (1, 8, 16)),
    *({"points": points, "tasks": 128} for points in (1, 4, 13, 17, 65)),
    *({"points": points, "tasks": 128, "width": 256} for points in (9, 33, 52, 65)),
    {"points": 26, "tasks": 128, "width": 128},
    {"ranks": (32, 120, 128), "tasks": 256, "inputs": 1},
    {"u_dim": 3000, "tasks": 1, "inputs": 1},
    *({"tasks": a, "inputs": i} for a, i in ((1, 1), (1, 512), (512, 1), (3, 5))),
    *({"ranks": ranks} for ranks in ((1, 1, 1), (3, 67, 65), (128, 128, 128), (4, 512, 512))),
    {"ranks": (128, 128, 128), "tasks": 256, "inputs": 1},
    {"ranks": (64, 256, 256), "tasks": 64},
    {"ranks": (1, 1024, 1024), "tasks": 1, "inputs": 256},
    *({"ranks": (64, 64, 64), "density": density} for density in (0.001, 0.1, 1.0)),
    {"ranks": (256, 256, 256), "density": 0.01, "tasks": 1, "inputs": 1},
    *({"channels": channels, "tasks": 64} for channels in (2, 8, 32)),
    *(
        {"ranks": (64, 64, 1024), "density": 0.001, "channels": 8, "tasks": a, "inputs": i}
        for a, i in ((1, 1), (32, 16))
    ),
    {"u_dim": 16384},
    {"u_dim": 16384, "tasks": 1, "inputs": 1},
    {"points": 4096, "tasks": 1, "inputs": 1, "width": 256},
]
SHARED_ONLY: list[dict[str, Any]] = [
    *({"points": 2048, "tasks": 128, "width": width} for width in (16, 64, 256, 1024)),
    {"points": 3, "tasks": 1024},
]


def cases(scale: int) -> Iterator[tuple[str, Workload]]:
    for shared in (False, True):
        for change in CHANGES + (SHARED_ONLY if shared else []):
            label = ", ".join(f"{name}={value}" for name, value in change.items()) or "base"
            workload = replace(BASE, shared=shared, **change)
            yield (
                f"{'shared' if shared else 'per-sample'}: {label}",
                replace(workload, tasks=scale * workload.tasks),
            )


def steps(workload: Workload, device: str, train: bool) -> dict[str, Step]:
    model, data = workload.model(device), workload.data(device)
    found = {backend: make_step(model, data, train, backend) for backend in choice.BACKENDS}
    try:
        found["native"]()
    except RuntimeError:  # no kernel for this size
        del found["native"]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--scale", type=int, default=1, help="multiplies the number of tasks")
    parser.add_argument("--only", default="", help="a regular expression that picks rows")
    options = parser.parse_args()
    print_row(
        *("Shape", "Step: reference, ms", "auto", "native"),
        *("Inference: reference, ms", "auto", "native"),
        header=True,
    )
    for label, workload in cases(options.scale):
        if not re.search(options.only, label):
            continue
        cells: list[object] = []
        for train in (True, False):
            times = compare(steps(workload, options.device, train), rounds=3, seconds=0.005)
            cells.append(times["reference"])
            for backend in ("auto", "native"):
                ours = times.get(backend)
                cells.append(f"{times['reference'].median / ours.median:.2f}x" if ours else "-")
        print_row(label, *cells)


if __name__ == "__main__":
    main()
