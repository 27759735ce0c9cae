"""A rough field, predicted three times as far as it was seen: python examples/rollout_field.py

The field drifts around a ring and diffuses. Its first frame is the input.
"""

import argparse

import numpy as np

import mno_ext as mno


def records(count: int, frames: int, seed: int) -> mno.Dataset:
    rng, k = np.random.default_rng(seed), 2 * np.pi * np.arange(1, 13)
    speed, s, t = rng.uniform(0.8, 1.2, (count, 1)), np.arange(32) / 32, 0.02 * np.arange(frames)
    modes = rng.normal(size=(count, 1, 12)) * np.exp(7j * rng.random((count, 1, 12))) / k**0.5
    modes = modes * np.exp((-1j * speed[..., None] * k - 1e-3 * k**2) * t[:, None])
    w = (modes @ np.exp(1j * k[:, None] * s)).real
    x = np.stack(np.meshgrid(t, s, indexing="ij"), -1).reshape(-1, 2)
    start = mno.Quantity("w0", sensors={"s": s})
    schema = mno.Schema(alpha="speed", u=start, x=["t", "s"], y="w")
    return mno.Dataset(alpha=speed, u=w[:, 0], x=x, y=w.reshape(count, -1), schema=schema)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    small = {"history": 1, "depth": 3, "progress": False}
    model = mno.fit(records(200, 7, seed=0), time="t", steps=200, device=device, **small)
    error = mno.evaluate(model, records(20, 19, seed=1)).relative_l2["mean"]
    print(f"The step is a {type(model.step).__name__}. Over 18 steps: {error:.2%} error")


if __name__ == "__main__":
    main()
