"""A training step (forward, loss, backward) against the best PyTorch form of the same model."""

import argparse
import contextlib
import platform
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import baselines
import spectral_step
import torch
from timing import Step, compare, graphed, print_row
from torch import Tensor
from workloads import WORKLOADS as SEPARABLE_WORKLOADS

import mno_ext as mno
from mno_ext.ops import choice, libraries

WORKLOADS = SEPARABLE_WORKLOADS | spectral_step.SPECTRAL_WORKLOADS
DEFAULTS = {
    "cpu": [name for name in WORKLOADS if name != "large"],
    "cuda": ["large", "scattered", "small", "grid", "sparse", "spectral-wide"],
}
OURS = "mno-ext"


def _forms(name: str, device: str) -> dict[str, spectral_step.Form]:
    workload = WORKLOADS[name]
    if isinstance(workload, spectral_step.SpectralWorkload):
        ours, rivals = spectral_step.forms(workload, device)
        return {OURS: ours, **rivals}
    model, data = workload.trained_model(device), workload.data(device)
    losses, parameters = baselines.forms(model)
    losses = {OURS: model, **losses}
    return {form: (partial(loss, *data), parameters) for form, loss in losses.items()}


def make_steps(name: str, device: str, precision: str) -> dict[str, Step]:
    """Our step and each baseline's, after a check that they compute the same loss."""
    torch._dynamo.reset()
    # Not fp32_precision: on torch 2.10, Inductor raises once that is set to "tf32".
    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")

    def make(loss: Callable[[], Tensor], parameters: list[Tensor]) -> Callable[[], Tensor]:
        def step() -> Tensor:
            for parameter in parameters:
                parameter.grad = None
            with torch.autocast(device, torch.bfloat16, precision == "bf16", cache_enabled=False):
                value = loss()
            value.backward()
            return value.detach()

        return step

    steps = {form: make(*parts) for form, parts in _forms(name, device).items()}
    for step in steps.values():
        torch.testing.assert_close(step().float(), steps[OURS](), rtol=1e-2, atol=0)
    return dict(steps)


def cpu_table(names: list[str]) -> None:
    library, threads = libraries.library(torch.device("cpu")), torch.get_num_threads()
    processor = platform.processor()
    with contextlib.suppress(OSError, IndexError):
        processor = Path("/proc/cpuinfo").read_text().split("model name\t: ")[1].splitlines()[0]
    print(f"{processor}, {threads} threads, {library.isa()}, torch {torch.__version__}\n")
    print_row(
        "Workload", "mno-ext, ms", "PyTorch, ms", "Form", "Ratio", "GFLOP/s", "Of peak", header=True
    )
    rounds = 10**6
    operations = library.peak(rounds, threads)
    for name in names:
        steps = make_steps(name, "cpu", "float32")
        times = compare(steps | {"peak": lambda: library.peak(rounds, threads)}, rounds=21)
        ours, peak = times.pop(OURS), operations / times.pop("peak").median
        best = min(times, key=lambda form: times[form].median)
        rate = WORKLOADS[name].operations() / ours.median
        speed = f"{rate / 1e9:.0f}", f"{rate / peak:.0%} of {peak / 1e9:.0f}"
        ratio = f"{times[best].median / ours.median:.1f}x"
        print_row(name, ours, times[best], best, ratio, *speed)


def _megabytes(step: Step) -> float:
    """The most that a step allocates beyond the model, its gradients and the data."""
    step()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def cuda_table(names: list[str], precisions: list[str]) -> None:
    # torch.compile takes longer than all the timing, so other processes fill its cache together.
    command = [sys.executable, __file__, "--device=cuda", "--compile-only"]
    for process in [
        subprocess.Popen([*command, f"--precision={precision}", name], stderr=subprocess.DEVNULL)
        for name in names
        for precision in precisions
    ]:
        process.wait()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, CUDA graphs on both sides\n")
    print_row(
        *("Workload", "Precision", "mno-ext, ms", "PyTorch, ms", "Form", "Ratio", "TFLOP/s"),
        *("mno-ext, MB", "PyTorch, MB"),
        header=True,
    )
    for name in names:
        for precision in precisions:
            steps = make_steps(name, "cuda", precision)
            memory = {form: _megabytes(step) for form, step in steps.items()}
            times = compare({form: graphed(step) for form, step in steps.items()}, rounds=7)
            ours = times.pop(OURS)
            best = min(times, key=lambda form: times[form].median)
            print_row(
                *(name, precision, ours, times[best], best),
                f"{times[best].median / ours.median:.1f}x",
                f"{WORKLOADS[name].operations() / ours.median / 1e12:.1f}",
                *(f"{memory[OURS]:.0f}", f"{memory[best]:.0f}"),
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--device", choices=DEFAULTS, default="cpu")
    parser.add_argument("--precision", choices=choice.PRECISIONS, help="on CUDA; default: each")
    parser.add_argument("--compile-only", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    names = options.workloads or DEFAULTS[options.device]
    if options.compile_only:
        make_steps(names[0], options.device, options.precision)
    elif options.device == "cpu":
        with mno.backend("native"):
            cpu_table(names)
    else:
        cuda_table(names, [options.precision] if options.precision else list(choice.PRECISIONS))


if __name__ == "__main__":
    main()
