"""PDEBench's files. Where a field changes in time, its first state is the input function."""

import re

import numpy as np

from mno_ext.data.conversion.catalog import FILENAME
from mno_ext.data.conversion.recognisers.contents import Contents, Doubt, Reading, spec
from mno_ext.data.conversion.recognisers.file_names import add_parameters
from mno_ext.data.conversion.recognisers.names import FIRST_STATE
from mno_ext.data.conversion.specs import Spec
from mno_ext.data.formats.hdf5 import text_attributes

_PARAMETERS = ("Nu", "rho", "Rho", "M", "eta", "Eta", "zeta", "Zeta", "dk")


def tensor(contents: Contents) -> Reading | None:
    """Advection, Burgers and reaction-diffusion: `tensor` over (sample, t, x)."""
    return _evolving(contents, ["tensor"]) if len(contents.shape("tensor")) > 2 else None


def compressible(contents: Contents) -> Reading | None:
    """Density, pressure and velocity over (sample, t, x, ...). A test case has one sample."""
    velocities = [name for name in ("Vx", "Vy", "Vz") if name in contents.entries]
    if not velocities or not (reading := _evolving(contents, ["density", "pressure", *velocities])):
        return None
    edges = {"trans" in source.path.stem.split("_") for source in contents.sources}
    if len(edges) > 1:
        raise Doubt("By their names, only some of the files have transmissive boundaries.")
    return reading


def darcy(contents: Contents) -> Reading | None:
    """The coefficient `nu` over (sample, x, y), and the steady `tensor` over (sample, 1, x, y)."""
    grid, shape = _grid(contents), contents.shape("nu")
    if list(grid) != ["x", "y"] or shape[1:] != tuple(grid.values()):
        return None
    if contents.shape("tensor") not in (shape, (shape[0], 1, *shape[1:])):
        return None
    specs = [spec("u", "nu", "sample", *grid), spec("y", "tensor", "sample", *grid)]
    specs += [spec("x", f"{axis}-coordinate", axis) for axis in grid]
    return _with_parameters(Reading(specs, aside=["t-coordinate"]), contents)


def incompressible(contents: Contents) -> Reading | None:
    """`velocity` and `particles` over (sample, t, x, y, channel), `force`, and each run's `t`."""
    shape = contents.shape("velocity")
    expected = {"particles": (*shape[:4], 1), "force": shape[:1] + shape[2:], "t": shape[:2]}
    if len(shape) != 5 or any(contents.shape(name) != each for name, each in expected.items()):
        return None
    configs = (text_attributes(source.path).get("@config", [""]) for source in contents.sources)
    if len({str(re.findall(r"^NU:.*", config[0], re.MULTILINE)) for config in configs}) > 1:
        raise Doubt("The files' configurations differ in the viscosity NU, which no array holds.")
    specs = [spec("x", "t", "sample", "t")]
    for name, last in (("velocity", "channel"), ("particles", 0)):
        specs.append(spec("u", name, "sample", 0, "x", "y", last))
        specs.append(spec("y", name, "sample", "t", "x", "y", last))
    specs.append(spec("u", "force", "sample", "x", "y", "channel"))
    centres = [f"{a}={0.5 / n!r}:{1 - 0.5 / n!r}" for a, n in zip("xy", shape[2:4], strict=True)]
    note = "The files hold no positions, so the cells are taken to fill the unit square."
    reading = Reading(specs, notes=[FIRST_STATE, note], options=["--grid", *centres])
    # The last number in a file's name is the seed.
    seeds = [float("".join(re.findall(r"-(\d+)$", s.path.stem)) or 0) for s in contents.sources]
    reading.structure = ["@latestIndex"]
    return _with_parameters(reading, contents, np.array(seeds))


def groups(contents: Contents) -> Reading | None:
    """In each group, `data` over (t, x, ..., channel), and its coordinates in `grid`."""
    axes = [axis for axis in "txyz" if f"*/grid/{axis}" in contents.entries]
    sizes = tuple(size for axis in axes for size in contents.shape(f"*/grid/{axis}"))
    shape = contents.shape("*/data")
    if axes[:2] != ["t", "x"] or len(sizes) != len(axes) or sizes not in (shape, shape[:-1]):
        return None
    names = [*axes, "channel"][: len(shape)]
    specs = [spec("u", "*/data", 0, *names[1:]), spec("y", "*/data", *names)]
    specs += [spec("x", f"*/grid/{axis}", axis) for axis in axes]
    return _with_parameters(Reading(specs, notes=[FIRST_STATE]), contents)


def _grid(contents: Contents) -> dict[str, int]:
    shapes = {axis: contents.shape(f"{axis}-coordinate") for axis in "xyz"}
    return {axis: shape[0] for axis, shape in shapes.items() if len(shape) == 1 and shape[0] > 1}


def _evolving(contents: Contents, fields: list[str]) -> Reading | None:
    grid = _grid(contents)
    shapes = {tuple(size for size in contents.shape(name) if size > 1) for name in fields}
    (shape, *others), space = shapes, tuple(grid.values())
    if others or not grid or shape[-len(grid) :] != space or len(shape) - len(grid) not in (1, 2):
        return None
    steps = shape[-len(grid) - 1]
    times: dict[tuple[int, ...], str] = {(steps,): "t"}
    times |= {(steps + 1,): "t=:-1"}  # the writer adds a spare time
    if not (t := times.get(contents.shape("t-coordinate"))):
        return None
    specs = [spec("x", "t-coordinate", t), *(spec("x", f"{a}-coordinate", a) for a in grid)]
    runs = ["sample"] * (len(shape) > len(grid) + 1 or contents.shape(fields[0])[0] == 1)
    for name in fields:
        specs += [spec("u", name, *runs, 0, *grid), spec("y", name, *runs, "t", *grid)]
    flat = [f"{axis}-coordinate" for axis in "yz" if contents.shape(f"{axis}-coordinate") == (1,)]
    return _with_parameters(Reading(specs, flat, [FIRST_STATE]), contents)


def _with_parameters(reading: Reading, contents: Contents, *known: np.ndarray) -> Reading:
    """Those in attributes, and then those in the files' names. `known` numbers there are none."""
    names = [n for n in contents.parameters(*_PARAMETERS) if contents.entries[n].array.size == 1]
    names.sort(key=lambda name: name.startswith(FILENAME))
    if padded := [n for n in names if n.startswith(FILENAME) and _is_padded(n, contents)]:
        raise Doubt(f"{padded[0]} has a leading zero in some names, which may stand for 0.")
    specs: list[Spec] = [spec("alpha", name) for name in names]
    reading.specs[:0] = specs
    by_file = [name for name in names if contents.all_have(name)]
    stated = [np.hstack(each) for each in contents.read_all(by_file).values()]
    return add_parameters(reading, contents, [*stated, *known], complete=True)


def _is_padded(name: str, contents: Contents) -> bool:
    """M01 is Mach 0.1 in the names of the test cases."""
    pattern = rf"(?<![A-Za-z]){name.removeprefix(FILENAME)}0\d"
    return any(re.search(pattern, source.path.stem) for source in contents.sources)
