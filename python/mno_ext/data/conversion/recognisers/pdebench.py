"""PDEBench's files. The input function is the state at the first time."""

from mno_ext.data.conversion.recognisers.contents import Contents, Reading, spec
from mno_ext.data.conversion.specs import Spec

_NOTE = "The input function is the output at its first time."


def one_dimension(contents: Contents) -> Reading | None:
    """A file for each parameter value, with `tensor` over (sample, t, x)."""
    shape = contents.shape("tensor")
    if len(shape) != 3 or contents.shape("x-coordinate") != shape[2:]:
        return None
    times: dict[tuple[int, ...], str] = {(shape[1],): "t"}
    times |= {(shape[1] + 1,): "t=:-1"}  # the writer adds a spare time
    if not (t := times.get(contents.shape("t-coordinate"))):
        return None
    specs = [
        *_parameters(contents),
        spec("u", "tensor", "sample", 0, "x"),
        spec("x", "t-coordinate", t),
        spec("x", "x-coordinate", "x"),
        spec("y", "tensor", "sample", "t", "x"),
    ]
    return Reading(specs, notes=[_NOTE])


def groups(contents: Contents) -> Reading | None:
    """In each group, `data` over (t, x, ..., channel), and its coordinates in `grid`."""
    axes = [axis for axis in "txyz" if f"*/grid/{axis}" in contents.entries]
    sizes = tuple(size for axis in axes for size in contents.shape(f"*/grid/{axis}"))
    shape = contents.shape("*/data")
    if axes[:2] != ["t", "x"] or len(sizes) != len(axes) or sizes not in (shape, shape[:-1]):
        return None
    names = [*axes, "channel"][: len(shape)]
    specs = [*_parameters(contents), spec("u", "*/data", 0, *names[1:])]
    specs += [spec("x", f"*/grid/{axis}", axis) for axis in axes]
    return Reading([*specs, spec("y", "*/data", *names)], notes=[_NOTE])


def _parameters(contents: Contents) -> list[Spec]:
    names = contents.parameters("Nu", "rho", "Rho")
    return [spec("alpha", name) for name in names if contents.entries[name].array.size == 1]
