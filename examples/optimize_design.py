"""Optimise a design through the model's gradients: python examples/optimize_design.py

A cooling fin has a length and a thickness. Find the lightest one whose base stays below 350 K.
"""

import argparse

import torch
from scipy.optimize import minimize

import mno_ext as mno

LOW, HIGH = torch.tensor([[0.02, 0.0005], [0.08, 0.003]], dtype=torch.float64)  # metres
X, LIMIT = torch.linspace(0, 1, 20, dtype=torch.float64)[:, None], 350.0


def solver(design: torch.Tensor) -> torch.Tensor:
    """The temperature along a fin that must shed 250 W for each metre of its width."""
    length, thickness = design.T[..., None]
    m = (2 * 60 / (200 * thickness)).sqrt()
    return 293 + 250 * (m * length * (1 - X.T)).cosh() / (200 * thickness * m * (m * length).sinh())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    runs = LOW + (HIGH - LOW) * torch.quasirandom.SobolEngine(2, True, seed=0).draw(32)
    data = mno.Dataset(alpha=runs, x=X, y=solver(runs))
    model = mno.fit(data, "kernel", seconds=2, device=device, progress=False)

    def design(unit: torch.Tensor) -> torch.Tensor:
        """The search runs in the unit square, where a step means the same along both axes."""
        return (LOW + (HIGH - LOW) * unit)[None]

    def mass(unit: torch.Tensor) -> torch.Tensor:
        return design(unit).log().sum()

    def margin(unit: torch.Tensor) -> torch.Tensor:
        return LIMIT - model(design(unit).to(device), None, X.to(device)).max().cpu()

    def for_scipy(function):
        return {
            "fun": lambda at: function(torch.tensor(at)).item(),
            "jac": lambda at: torch.autograd.functional.jacobian(
                function, torch.tensor(at)
            ).numpy(),
        }

    found = minimize(
        x0=[0.5, 0.5],
        bounds=[(0, 1)] * 2,
        constraints={"type": "ineq", **for_scipy(margin)},
        **for_scipy(mass),
    )
    best = design(torch.tensor(found.x))

    # An optimiser seeks out a model's errors, so check its answer with the solver.
    peak = solver(best).max()
    print(f"The best fin is {1e3 * best[0, 0]:.1f} mm long and {1e3 * best[0, 1]:.2f} mm thick.")
    print(f"The solver gives it {peak:.2f} K, for a limit of {LIMIT:.0f} K.")
    assert found.success and abs(peak - LIMIT) < 0.5
    assert not mno.unsupported(model, mno.Dataset(alpha=best, x=X)).any()


if __name__ == "__main__":
    main()
