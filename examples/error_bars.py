"""Calibrate 90% bands, and count what they cover on new tasks: python examples/error_bars.py"""

import argparse

import torch

import mno_ext as mno


def oscillators(tasks: int) -> mno.Dataset:
    """Undamped motion at the frequency alpha, from the position and velocity u."""
    alpha, u, t = 2 + 4 * torch.rand(tasks, 1), torch.rand(tasks, 8, 2), torch.linspace(0, 1, 64)
    y = u @ torch.stack([torch.cos(alpha * t), torch.sin(alpha * t) / alpha], dim=1)
    return mno.Dataset(alpha=alpha, u=u, x=t, y=y)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    torch.manual_seed(0)
    small = {"ranks": (6, 4, 16), "width": 32, "depth": 2, "progress": False}
    model = mno.fit(oscillators(140), steps=300, coverage=0.9, device=device, **small)

    test = oscillators(200)
    band = mno.predict_band(model, test)  # calibrated on tasks that were kept out of training
    share = ((band.low <= test.y) & (test.y <= band.high)).float().mean()
    width = (band.high - band.low).median() / 2
    print(f"Bands of about +-{width:.2g} cover {share:.1%} of the points of new tasks.")


if __name__ == "__main__":
    main()
