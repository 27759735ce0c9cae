"""A wrong argument is named, with what was expected and what was given."""

import re

import pytest
import torch

import mno_ext as mno
from zoo import every_kind, make

GOOD = {"alpha": (3, 1, 2), "u": (3, 3, 3), "x": (5, 2), "target": (3, 3, 5), "mask": (3, 3, 5)}


def call(model, **changes):
    given = {n: torch.ones(s, dtype=torch.bool if n == "mask" else None) for n, s in GOOD.items()}
    for name, value in changes.items():
        given[name] = given[name].new_ones(value) if isinstance(value, tuple) else value
    return model(**given)


@every_kind
def test_shapes(kind):
    model = make(kind)
    assert call(model).isfinite()
    for changes, *words in [
        ({"alpha": (3, 1, 4)}, "alpha", "(..., 2)", "(3, 1, 4)"),
        ({"u": (3, 3, 1)}, "u", "(..., 3)", "(3, 3, 1)"),
        ({"x": (5,)}, "x", "(..., 2)", "(5,)"),
        ({"alpha": (3, 2)}, "alpha (3, 2) and u (3, 3, 3)", "alpha[:, None]"),
        ({"alpha": (2, 1, 2)}, "alpha and u", "(2, 1)", "(3, 3)"),
        ({"x": (3, 5, 2)}, "x", "(J, d)", "(3, 3)", "(3, 5, 2)"),
        ({"x": (2,)}, "x", "(J, d)", "(2,)"),
        ({"x": (3, 2, 5, 2)}, "x", "(3, 3)", "(3, 2)"),
        ({"target": (3, 3, 5, 1)}, "target", "(3, 3, 5)", "(3, 3, 5, 1)"),
        ({"target": (3, 1, 5)}, "target", "(3, 3, 5)", "(3, 1, 5)"),
        ({"target": (5,)}, "target", "(3, 3, 5)", "(5,)"),
        ({"mask": (3, 5)}, "mask", "(3, 3, 5)", "(3, 5)"),
        ({"mask": (3, 3, 1)}, "mask", "(3, 3, 5)", "(3, 3, 1)"),
        ({"mask": ()}, "mask", "(3, 3, 5)", "()"),
    ]:
        with pytest.raises(ValueError, match=".*".join(map(re.escape, words))):
            call(model, **changes)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"alpha": None}, TypeError, "alpha must be a torch.Tensor, got NoneType"),
        ({"u": torch.ones(3, 3, 3).numpy()}, TypeError, "u must be a torch.Tensor, got ndarray"),
        ({"target": 0.0}, TypeError, "target must be a torch.Tensor, got float"),
        ({"x": torch.ones(5, 2) * 1j}, TypeError, "x is complex"),
        ({"mask": torch.ones(5)}, TypeError, "mask must be boolean"),
        ({"x": torch.ones(5, 2, device="meta")}, ValueError, "x is on meta, but the model is on"),
    ],
)
def test_types_and_devices(changes, error, message):
    with pytest.raises(error, match=message):
        call(make(), **changes)


@pytest.mark.parametrize("name", ["alpha", "u"])
def test_an_input_that_the_model_lacks_is_not_ignored(name):
    with pytest.raises(ValueError, match=f"has no {name}"):
        call(make(**{f"{name}_dim": None}))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alpha_dim": None, "u_dim": None}, "both be None"),
        ({"x_dim": 0}, "x_dim"),
        ({"u_dim": 2.5}, "u_dim"),
        ({"ranks": (4, 4)}, "ranks like"),
        ({"ranks": (4, 0, 4)}, "each rank"),
        ({"width": True}, "width"),
        ({"depth": (1, 1, 0)}, "depth"),
        ({"activation": "elu"}, "activation"),
        ({"fourier_features": -1}, "fourier_features"),
        ({"clip": 0}, "clip"),
        ({"clip": float("nan")}, "clip"),
        ({"channels": 0}, "channels"),
        ({"theta": torch.ones(4, 4)}, "theta must have shape"),
        ({"alpha_dim": None, "alpha_branch": torch.nn.Identity()}, "no alpha_branch"),
    ],
    ids=str,
)
def test_constructor(options, message):
    with pytest.raises(ValueError, match=message):
        mno.SeparableMNO(**{"alpha_dim": 2, "u_dim": 3, "x_dim": 1, "width": 4} | options)
