"""The built-in families, one a module. Each has a `solve` function and a `FAMILY`."""

from collections.abc import Callable

from ...data import Dataset
from .._numbers import whole
from ..problem import Problem
from ..sampling import sample
from . import (
    conservation,
    integral,
    klein_gordon,
    reaction_advection,
    variable_diffusion,
    variable_wave,
)

PDE_FAMILIES: dict[str, Problem] = {
    "conservation": conservation.FAMILY,
    "reaction-advection": reaction_advection.FAMILY,
    "klein-gordon": klein_gordon.FAMILY,
    "variable-diffusion": variable_diffusion.FAMILY,
    "variable-wave": variable_wave.FAMILY,
}
FAMILIES: dict[str, Problem] = {**PDE_FAMILIES, "integral": integral.FAMILY}


def generate(
    name: str,
    *,
    tasks: int,
    inputs: int,
    seed: int,
    out_of_distribution: bool = False,
    progress: Callable[[int], object] | None = None,
) -> Dataset:
    """Sample `tasks` x `inputs` noise-free solutions of a built-in family, on its own grid."""
    if name not in FAMILIES:
        raise ValueError(f"unknown family {name!r}; choose from {', '.join(FAMILIES)}")
    return sample(
        FAMILIES[name],
        n_alpha=whole("tasks", tasks),
        n_u=whole("inputs", inputs),
        seed=seed,
        out_of_distribution=out_of_distribution,
        progress=progress,
    )
