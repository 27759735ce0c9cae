"""Errors of rollouts beyond the training horizon; docs/time.md has the method.

python bench/rollouts.py --seconds 30
python bench/rollouts.py --cases vorticity --models default fno fno-soap
"""

import argparse
import warnings
from collections.abc import Callable

import torch
from rollout_sets import oscillator, turbulence
from timing import print_row

import mno_ext as mno
from mno_ext.analysis import PredictionWarning

TRAIN_SEED, TEST_SEED = 0, 1


def forced(records: int, seconds: float, noise: float = 0.0, **options: int) -> Callable:
    return lambda: (
        oscillator(records, seconds, TRAIN_SEED, noise=noise, **options),
        oscillator(100, 50, TEST_SEED, **options),
    )


CASES = {
    "oscillator": forced(1000, 10),
    "displacement-only": forced(1000, 10, channels=1),
    "few-records": forced(40, 10),
    "two-long-records": forced(2, 200, is_one_system=True),
    "noisy": forced(1000, 10, noise=0.03),
    "vorticity": lambda: (turbulence(1000, 4, TRAIN_SEED), turbulence(100, 12, TEST_SEED)),
}


def own(train: mno.Dataset, test: mno.Dataset, seconds: float) -> tuple[torch.Tensor, int]:
    model = mno.fit(train, time="t", seconds=seconds, progress=False)
    return mno.predict(model, test), int(mno.unsupported(model, test).sum())


def fno(optimiser: str, train: mno.Dataset, test: mno.Dataset, seconds: float) -> torch.Tensor:
    """It learns the change in one step, from all pairs of frames."""
    import accuracy_fno

    def inputs(alpha: torch.Tensor, frames: torch.Tensor) -> torch.Tensor:
        constants = alpha.float()[..., None, None].expand(-1, -1, *frames.shape[2:])
        return torch.cat([frames, constants], 1)

    torch.set_flush_denormal(True)
    torch.optim.AdamW([torch.zeros(1)]).step()  # its slow first import is start-up, not training
    frames = train.y.view(len(train), -1, 1, *train.u_shape)
    alpha = train.alpha.repeat_interleave(frames.shape[1] - 1, 0)
    pairs = inputs(alpha, frames[:, :-1].flatten(0, 1)), frames.diff(dim=1).flatten(0, 1)
    change = accuracy_fno.train(optimiser, *pairs, seconds)
    states = [test.u.view(len(test), 1, *test.u_shape)]
    with torch.no_grad():
        while len(states) * test.u_dim < test.points:
            states.append(states[-1] + change(inputs(test.alpha, states[-1])))
    return torch.cat(states, 1).flatten(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument(
        "--models", nargs="+", choices=["default", "fno", "fno-soap"], default=["default"]
    )
    parser.add_argument("--seconds", type=float, default=30)
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", PredictionWarning)  # they are counted
    print_row("Case", "Model", "Mean, %", "Median, %", "Last tenth, %", "Unsupported", header=True)
    for case in options.cases:
        train, test = CASES[case]()
        late = test.x[:, 0] > 0.9 * test.x[:, 0].max()
        for model in options.models if case == "vorticity" else ["default"]:
            if model == "default":
                y, marked = own(train, test, options.seconds)
            else:
                y, marked = (
                    fno("soap" if "soap" in model else "adamw", train, test, options.seconds),
                    0,
                )
            whole, last = (
                100
                * (y - test.y)[:, at].flatten(1).norm(dim=1)
                / test.y[:, at].flatten(1).norm(dim=1)
                for at in (slice(None), late)
            )
            figures = (f"{each:.3g}" for each in (whole.mean(), whole.median(), last.mean()))
            print_row(case, model, *figures, str(marked))


if __name__ == "__main__":
    main()
