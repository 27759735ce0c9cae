"""The built-in families, one a module. Each has a `solve` function and a `FAMILY`."""

from collections.abc import Callable

from ...data import Dataset
from ..sampling import sample
from . import (
    conservation,
    darcy,
    integral,
    klein_gordon,
    reaction_advection,
    rough_burgers,
    variable_diffusion,
    variable_wave,
    vorticity,
)
from .family import Family

PDE_FAMILIES: dict[str, Family] = {
    "conservation": conservation.FAMILY,
    "reaction-advection": reaction_advection.FAMILY,
    "klein-gordon": klein_gordon.FAMILY,
    "variable-diffusion": variable_diffusion.FAMILY,
    "variable-wave": variable_wave.FAMILY,
}
ROUGH_FAMILIES: dict[str, Family] = {
    "rough-burgers": rough_burgers.FAMILY,
    "vorticity": vorticity.FAMILY,
    "darcy": darcy.FAMILY,
}
FAMILIES: dict[str, Family] = {**PDE_FAMILIES, **ROUGH_FAMILIES, "integral": integral.FAMILY}


def generate(
    name: str,
    *,
    tasks: int | None = None,
    inputs: int | None = None,
    seed: int,
    resolution: int | None = None,
    out_of_distribution: bool = False,
    progress: Callable[[int], object] | None = None,
) -> Dataset:
    """Sample `tasks` x `inputs` noise-free solutions of a built-in family, on its own grid.

    The counts default to those of the benchmark's training set. `resolution` records the same
    samples at another number of points along each axis of `u`.
    """
    if name not in FAMILIES:
        raise ValueError(f"unknown family {name!r}; choose from {', '.join(FAMILIES)}")
    family = FAMILIES[name].at_resolution(resolution)
    n_alpha, n_u = family.counts(tasks, inputs)
    return sample(
        family,
        n_alpha=n_alpha,
        n_u=n_u,
        seed=seed,
        out_of_distribution=out_of_distribution,
        progress=progress,
    )
