"""neuraloperator's .pt files: the input `x` and the output `y` on one grid, samples first."""

from mno_ext.data.conversion.recognisers.contents import MAX_CHANNELS, Contents, Reading, spec

_GRIDS = {1: ["x"], 2: ["i", "j"], 3: ["i", "j", "k"]}


def pair(contents: Contents) -> Reading | None:
    """`y` may have an axis of times before the grid."""
    u, y = ([size for size in contents.shape(name) if size > 1] for name in "xy")
    if contents.formats != {"PyTorch"} or len(u) - 1 not in _GRIDS or u[:1] != y[:1]:
        return None
    has_time = y[2:] == u[1:] != y[1:-1]  # or the times could as well come last
    if not (has_time or u == y) or min(y[1:]) <= MAX_CHANNELS or contents.shape("x")[0] == 1:
        return None
    grid = _GRIDS[len(u) - 1]
    return Reading(
        [spec("u", "x", "sample", *grid), spec("y", "y", "sample", *["t"] * has_time, *grid)]
    )
