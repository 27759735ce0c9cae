"""What arrays and columns are usually called. Only proposals use this; conversion never does."""

import re

from mno_ext.data.conversion.catalog import FILENAME

# The first kind with a pattern that fits the whole of a plain name is that name's kind.
_KINDS = {
    "ignored": r"""(.*_)?(seeds?|index|indices|idx|edges?|triang.*|connect.*|faces|version)
        | cells | elements | tri | d[txyz] | n[txyz] | .*_(bnds|bounds|shape|parts) | elapsed.*
        | column0 | unnamed.*""",
    "id": r"""(.*_)?id | (run|case|sample|sim|simulation|experiment|trial|traj|trajectory|member
        | batch|realization|instance|profile|column|part|shard|chunk|file)s?(_?(id|no|number))?""",
    "mask": r"(.*_)?mask | valid",
    "time": r"""t | tt | ts | times? | time_?steps
        | t_?(coordinate|coords?|grid|span|star|eval|vals|values)""",
    "coordinate": r"""([xyzr])\1?s? | x_?[123] | xy | xyz | xt | tx | x/1 | trunk.* | header
        | [xyz]_?(coordinate|coords?|grid|star|pos|vals) | grid.* | coord.* | points? | pts
        | nodes? | mesh.* | pos | positions? | vertices | loc | locations? | lon | longitude | lat
        | latitude | depth | height | altitude | radius | wavelength""",
    "input": r"""a(_.*)? | f | k | g | [uvwhcsy]_?(0|in|init) | ics? | bcs? | init.* | inputs?(_.*)?
        | coeff?.* | forc.* | source.* | rhs | branch.* | perm.* | conductivity | load
        | boundary.* | features | x/0""",
    "parameter": r"""alphas? | beta | gamma | kappa | lam | lambda | mu_?\d* | nu | rho | eps
        | epsilon | theta | omega | re | pr | ra | pe | ma | mach | reynolds | visc.* | diffusivity
        | param.* | freq | frequency | aoa | angle""",
    "output": r"""outputs?(_.*)? | out | targets? | labels? | u?_?sol(n|s|utions?)? | tensor
        | response | results? | values? | .*loss""",
}
_SPLIT = r"(?:^|(?<=[_/]))(train|training|test|testing|val|valid|validation)(?=$|[_/\d*])"


def plain(name: str) -> str:
    """The name without its groups, units, case and words such as `train`."""
    name = re.sub(r"\s*[\[(][^\])]*[\])]\s*$", "", name).lower()
    if deepxde := re.fullmatch(r"x(?:_train|_test|_train/|_test/|/)([01])", name):
        return f"x/{deepxde[1]}"  # its branch and trunk
    name = re.sub(_SPLIT, "", name) or name
    parts = [re.sub(r"[-\s]+", "_", part.strip("_*- ")) for part in re.split("[/@]", name)]
    return next((part for part in reversed(parts) if part), "")


def kind(name: str) -> str:
    """One of the keys of `_KINDS`, or the empty string."""
    word = plain(name)
    found = next((key for key, words in _KINDS.items() if re.fullmatch(words, word, re.X)), "")
    return "parameter" if name.startswith(FILENAME) and found not in ("id", "ignored") else found


def is_held_out(name: str) -> bool:
    """Whether the name says that these are test or validation data."""
    words = re.findall(_SPLIT, name.lower())
    return name != "valid" and any(not word.startswith("train") for word in words)
