"""Datasets brought into another schema's form."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mno_ext.data import Dataset, load_data, save_data
from mno_ext.schema import Quantity, Schema

RNG = np.random.default_rng(0)
S, T = np.linspace(0, 1, 4), np.linspace(0, 2, 3)
INPUTS = {
    "nu": (Quantity("nu", "m2/s"), RNG.random((6, 1))),
    "p": (Quantity("p", shape=2), RNG.random((6, 2))),
    "metal": (Quantity("metal", labels=["a", "b"]), np.eye(2)[[0, 1, 1, 0, 1, 0]]),
    "f": (Quantity("f", sensors={"s": S, "t": T}), RNG.random((6, 12))),
}
X, Y = RNG.random((5, 2)), RNG.random((6, 5, 3))


def dataset(inputs=INPUTS, x=(0, 1), y=(0, 1, 2), **changed):
    quantities, columns = zip(*(changed.get(name, INPUTS[name]) for name in inputs), strict=True)
    schema = Schema(u=quantities, x=["rz"[k] for k in x], y=[("T [K]", "c", "w")[k] for k in y])
    return Dataset(u=np.hstack(columns), x=X[:, x], y=Y[..., y], schema=schema)


MODEL = dataset()


def assert_aligned(data):
    found = data.aligned_to(MODEL.schema)
    for a, b in zip(found.block(0, 6), MODEL.block(0, 6), strict=True):
        assert a is b or torch.equal(a, b)
    assert found.schema.to_dict() == MODEL.schema.to_dict()


@settings(derandomize=True, deadline=None, database=None, max_examples=30)
@given(st.permutations(list(INPUTS)), st.permutations(range(2)), st.permutations(range(3)))
def test_any_order_of_quantities_gives_the_same_arrays(inputs, x, y):
    assert_aligned(dataset(inputs, x, y))


def test_a_file_keeps_its_schema_and_is_aligned_on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr("mno_ext.data.files.SMALL_ARRAY_BYTES", 0)
    data = dataset(reversed(INPUTS), (1, 0), (2, 0, 1))
    for name in ("a.npz", "a.h5"):
        save_data(data, tmp_path / name)
        assert load_data(tmp_path / name).schema.to_dict() == data.schema.to_dict()
    assert_aligned(Dataset(**np.load(tmp_path / "a.npz")))
    on_disk = load_data(tmp_path / "a.h5", in_memory=False)
    assert on_disk.aligned_to(MODEL.schema).on_disk
    assert_aligned(on_disk)


def test_labels_and_sensors_in_another_order():
    metal = (
        Quantity("metal", labels=["unused", "b", "a"]),
        np.c_[np.zeros(6), INPUTS["metal"][1][:, ::-1]],
    )
    field = INPUTS["f"][1].reshape(6, 4, 3)[:, ::-1].transpose(0, 2, 1).reshape(6, 12)
    assert_aligned(dataset(metal=metal, f=(Quantity("f", sensors={"t": T, "s": S[::-1]}), field)))


def test_axes_without_positions_are_matched_by_their_names():
    values = RNG.random((2, 3, 3))
    here, there = (Schema(u=Quantity("f", shape=(3, 3), axes=axes)) for axes in ("ji", "ij"))
    data = Dataset(u=values.reshape(2, 9), x=S, schema=here)
    found = data.aligned_to(there.having("x", data.schema.x))
    assert np.array_equal(found.u.view(2, 3, 3), values.transpose(0, 2, 1))


def test_columns_without_names_are_matched_by_position():
    assert_aligned(Dataset(u=MODEL.u, x=X, y=Y))
    with pytest.raises(ValueError, match=r"u with 16 column.*takes u with 17 column.*nu, p"):
        Dataset(u=MODEL.u[:, 1:], x=X).aligned_to(MODEL.schema)


@pytest.mark.parametrize(
    ("name", "quantity", "message"),
    [
        ("nu", Quantity("mu"), "lacks nu, and has mu, unknown to the model"),
        ("nu", Quantity("nu [cm2/s]"), "nu is in cm2/s, but the model has it in m2/s"),
        ("metal", Quantity("metal", labels="ac"), "metal has the label 'c', unknown to the model"),
        ("metal", Quantity("metal", shape=2), "metal holds numbers"),
        ("f", Quantity("f", sensors={"s": S / 2, "t": T}), "f does not suit .* do not cover s"),
        ("f", Quantity("f", sensors={"s": S, "z": T}), "sensors of f lie along s, z"),
        ("f", Quantity("f", shape=(3, 4)), r"f has a grid of \(3, 4\)"),
        ("f", Quantity("f", shape=(4, 3), moving=True), "sensors of f differ from sample"),
    ],
)
def test_what_does_not_match_is_refused_by_name(name, quantity, message):
    with pytest.raises(ValueError, match=message):
        dataset(**{name: (quantity, INPUTS[name][1])}).aligned_to(MODEL.schema)


def test_a_missing_quantity_or_channel_is_refused():
    for data, name in ((dataset(["nu", "metal", "f"]), r"p\[0\]"), (dataset(y=(0, 2)), "c")):
        with pytest.raises(ValueError, match=f"lacks {name}"):
            data.aligned_to(MODEL.schema)


def test_an_input_with_a_grid_lies_on_the_last_axes_of_x():
    def on_grid(n):
        x = np.stack(np.meshgrid(T, *[np.linspace(0, 1, n)] * 2, indexing="ij"), -1)
        u = (x[0, ..., 1] + 2 * x[0, ..., 2]).reshape(1, -1)
        return Dataset(u=np.c_[u, -u], x=x.reshape(-1, 3), u_shape=(n, n), u_parts=(n * n,) * 2)

    found = on_grid(8).aligned_to(on_grid(6).schema)
    assert found.u_shape == (6, 6) and torch.allclose(found.u, on_grid(6).u)


def test_a_schema_must_fit_its_arrays():
    with pytest.raises(ValueError, match=r"alpha has 3 column\(s\), but its schema has a \(1\), b"):
        Dataset(alpha=np.ones((2, 3)), x=S, schema=Schema(alpha=["a", "b"]))
    with pytest.raises(ValueError, match="needs a name of its own"):
        Schema(alpha=["a", "a"])
    with pytest.raises(ValueError, match="schema is damaged"):
        Dataset(alpha=np.ones((2, 3)), x=S, schema=np.frombuffer(b'{"alpha": [3]}', np.uint8))
