"""The conventional names. They are exact: `T` may be a temperature, and `Nu` a Nusselt number."""

import re

TIME, SPACE, ID = "time", "space", "id"
PARAMETER, FUNCTION, OUTPUT = "parameter", "function", "output"
# `u` and `y` are not here, because their roles depend on what stands beside them.
_NAMES = {
    TIME: "t time",
    SPACE: "x z grid",
    PARAMETER: "alpha params parameters beta gamma kappa lambda mu nu Re Pr Ra Pe Ma mach "
    "viscosity diffusivity",
    FUNCTION: "u0 ic f rhs forcing",
    OUTPUT: "usol sol solution output outputs value values",
    ID: "id run run_id case case_id sample sample_id sim member seed",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
# Each of these may hold several parameters. Any other parameter is one number for a sample.
LISTS = ("alpha", "mu", "params", "parameters")
FIRST_STATE = "The input function is the output at its first time."
_UNIT = re.compile(r"\s*\[[^][\0]*\]$|\s+\([^()\0]*\)$")


def word(name: str) -> str:
    """`nu` for `run/nu`, `@nu` and `nu [m2/s]`; `y` for `y_*`; and `mu` for `mu_2`."""
    last = re.split("[/@]", _UNIT.sub("", name))[-1]
    return re.sub(rf"_?\*$|^({'|'.join(LISTS)})_?\d+$", r"\1", last)


def kind(name: str) -> str | None:
    return _KINDS.get(word(name))
