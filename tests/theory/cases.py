"""Operators with known constants, and hard inputs for them. Run it for the table in the docs."""

import math
import time
from dataclasses import replace

import torch

from mno_ext import theory

LINE = theory.LipschitzSpace(dim=1, half_width=0.5, lipschitz=0.5, bound=1.0)
SQUARE = replace(LINE, dim=2)
WIDE = theory.LipschitzSpace(dim=1, half_width=2.0, lipschitz=0.25, bound=2.0)


def constants(W=LINE, U=LINE, V=LINE, lipschitz_alpha=0.5, lipschitz_u=0.5, **more):
    return dict(W=W, U=U, V=V, lipschitz_alpha=lipschitz_alpha, lipschitz_u=lipschitz_u, **more)


def pointwise(alpha, u, x):
    """It uses both Lipschitz constants in full at every point, so it makes the bound tight."""
    return (alpha(x) + u(x)) / 2


def kernel(alpha, u, x):
    y = theory.Cover(LINE, 32).sensors
    return (alpha(y) * u(y)) @ torch.cos(x - y.T).T / 64


def maximum(alpha, u, x):
    y = SQUARE.grid(9)
    peak = torch.maximum(alpha(y).amax(dim=1), u(LINE.grid(17)).abs().amin(dim=1))
    return (peak[:, None] + x.norm(dim=1)) / 2 - 0.25


def mean_square(alpha, u, x):
    """Lipschitz in L^2 of a domain of length 4, with constants 0.25 and 0.1."""
    y = theory.Cover(WIDE, 64).sensors
    norms = [(4 * f(y).square().mean(dim=1, keepdim=True)).sqrt() for f in (alpha, u)]
    return torch.sin(0.25 * norms[0] - 0.1 * norms[1] + 0.5 * x.abs().T)


CASES = {
    "pointwise, 1-D": (pointwise, constants()),
    "kernel, 1-D": (kernel, constants()),
    "maximum, 2-D alpha and x": (maximum, constants(W=SQUARE, V=SQUARE)),
    "pointwise, all 2-D": (pointwise, constants(SQUARE, SQUARE, SQUARE)),
    "norms, r=2": (mean_square, constants(WIDE, WIDE, LINE, 0.25, 0.1, r=2)),
}


def hard_inputs(cover, count, seed):
    """`count` each of random kinked functions, constants, and spikes that the sensors miss."""
    space = cover.space
    kinked = space.sample(count, seed=seed)
    levels = space.bound * torch.linspace(-1, 1, count, dtype=torch.float64)[:, None]

    def functions(points):
        gap = (points[:, None] - cover.sensors).norm(dim=-1).amin(dim=1)
        spikes = (levels + space.lipschitz * gap).clamp(max=space.bound)
        return torch.cat([kinked(points), levels.expand(-1, len(points)), spikes])

    return functions


def measured_error(net, count):
    alpha = hard_inputs(net.plan.alpha_cover, count, seed=1)
    u = hard_inputs(net.plan.u_cover, count, seed=2)
    x = net.plan.V.grid(101 if net.plan.V.dim == 1 else 13)
    y = net(alpha(net.alpha_sensors), u(net.u_sensors), x)
    return (y - net.G(alpha, u, x)).abs().max().item()


if __name__ == "__main__":
    runs = [(name, 0.1, "separable") for name in CASES]
    runs += [("pointwise, 1-D", eps, "separable") for eps in (0.05, 0.01)]
    runs += [("pointwise, 1-D", eps, "concatenated") for eps in (0.1, 0.01)]
    for name, eps, form in runs:
        G, arguments = CASES[name]
        start = time.process_time()
        net = theory.construct(G, **arguments, eps=eps, form=form)
        error, plan = measured_error(net, 100), net.plan
        print(
            f"| {name} | {form} | {eps} | {plan.promised_error:.4f} | {error:.4f} | {plan.bumps} "
            f"| {plan.alpha_cover.count} + {plan.u_cover.count} "
            f"| 10^{plan.log_theta_entries / math.log(10):.0f} | {plan.worst_calls} "
            f"| {time.process_time() - start:.2f} |"
        )
