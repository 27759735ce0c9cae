"""The roles that conventional names give, before any axis is known."""

from typing import NamedTuple

from mno_ext.data.conversion.recognisers.contents import Contents
from mno_ext.data.conversion.recognisers.names import FUNCTION, OUTPUT, SPACE, TIME, kind, word


class Roles(NamedTuple):
    alpha: list[str]
    u: list[str]
    x: list[str]  # the time first
    y: str

    @property
    def arrays(self) -> list[str]:
        return [self.y, *self.x, *self.u]

    @property
    def evolves(self) -> bool:
        """Whether the output is a field over time and space."""
        return len(self.x) > 1 and kind(self.x[0]) == TIME

    @property
    def lacks_start(self) -> bool:
        """Then no name says whether the first state is an input, or the same in all samples."""
        return self.evolves and not any(word(name) in ("u0", "ic", "u") for name in self.u)


def roles_of(contents: Contents) -> Roles | None:
    """`u` may be an input or the solution, and `y` the output or a coordinate."""

    def rank(name: str) -> int:
        return sum(size > 1 for size in contents.shape(name))

    u, y = contents.named("u"), contents.named("y")
    functions, space, outputs = map(contents.of_kind, (FUNCTION, SPACE, OUTPUT))
    if outputs:
        space += y  # and a `u` beside them stays unexplained
    elif not (u and y):
        outputs = u + y
    elif rank(y[0]) > 1:
        functions, outputs = functions + u, y
    elif rank(u[0]) > 2 or (rank(u[0]) == 2 and len(contents.entries[u[0]].matches) > 1):
        space, outputs = space + y, u
    x = contents.of_kind(TIME) + sorted(space, key=word)
    words = [word(name) for name in (*x, *functions)]
    if len(outputs) != 1 or len(set(words)) < len(words):
        return None
    return Roles(contents.parameters(), functions, x, outputs[0])
