"""Records of 5 s, and a prediction for 50 s: python examples/rollout.py

A damped pendulum is driven by a torque. Only its angle is recorded.
"""

import argparse

import numpy as np

import mno_ext as mno


def records(count: int, seconds: float, seed: int) -> mno.Dataset:
    rng, dt = np.random.default_rng(seed), 0.01
    damping, t = rng.uniform(0.5, 1, count), np.arange(0, seconds + dt / 2, dt)
    speeds, phases = rng.uniform(0.3, 3, (2, 6, count, 1))
    torque = 0.3 * np.sin(speeds * t + 7 * phases).sum(0)
    angle, speed = np.zeros_like(torque), np.zeros(count)
    for k in range(1, len(t)):
        speed += dt * (torque[:, k - 1] - damping * speed - 4 * np.sin(angle[:, k - 1]))
        angle[:, k] = angle[:, k - 1] + dt * speed
    t, torque, angle = t[::10], torque[:, ::10], angle[:, ::10]
    signal = mno.Quantity("torque", sensors={"t": t})
    schema = mno.Schema(alpha="damping", u=signal, x="t", y="angle")
    return mno.Dataset(alpha=damping, u=torque, x=t, y=angle, schema=schema)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    model = mno.fit(records(400, 5, seed=0), time="t", steps=300, device=device, progress=False)
    result = mno.evaluate(model, records(20, 50, seed=1))
    print(f"A step reads {model.history} states. Over 50 s: {result.relative_l2['mean']:.2%} error")
    for span in (result.horizon or [])[::3]:
        print(f"  until {span['until']:g} s: {span['relative_l2']:.2%}")


if __name__ == "__main__":
    main()
