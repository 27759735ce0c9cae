import numpy as np
import pytest
import torch

from mno_ext.data import Dataset


def zeros(**shapes):
    return {name: np.zeros(shape) for name, shape in shapes.items() if shape is not None}


GROUPED = {"alpha": (4, 2), "u": (4, 3, 5), "x": (7, 2), "y": (4, 3, 7)}
ROWS = {"alpha": (4, 2), "u": (4, 5), "x": (7, 2), "y": (4, 7)}


@pytest.mark.parametrize(
    ("shapes", "sample_shape", "channels"),
    [
        (GROUPED, (4, 3), None),
        (GROUPED | {"u": (1, 3, 5), "y": (4, 3, 7, 2)}, (4, 3), 2),
        (GROUPED | {"x": (4, 3, 7, 2), "alpha": None}, (4, 3), None),
        (GROUPED | {"u": None, "y": (4, 1, 7)}, (4, 1), None),
        (GROUPED | {"u": None, "y": (4, 1, 7, 7)}, (4, 1), 7),
        (GROUPED | {"u": (1, 3, 5), "y": None}, (4, 3), None),
        (ROWS, (4,), None),
        (ROWS | {"y": (4, 7, 7)}, (4,), 7),
        (ROWS | {"u": None, "y": (4, 7, 3)}, (4,), 3),
        (ROWS | {"u": None, "y": None}, (4,), None),
        (ROWS | {"x": (4, 7, 2), "alpha": None}, (4,), None),
        (ROWS | {"x": (7,), "alpha": (4,)}, (4,), None),
    ],
)
def test_layouts(shapes, sample_shape, channels):
    data = Dataset(**zeros(**shapes))
    assert (data.sample_shape, data.channels, data.points) == (sample_shape, channels, 7)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (GROUPED | {"y": (4, 3, 8)}, r"y has shape \(4, 3, 8\).*J = 7 to match x"),
        (GROUPED | {"u": (5, 3, 5)}, r"u has shape \(5, 3, 5\).*A = 4 to match alpha"),
        (GROUPED | {"x": (4, 7, 2)}, r"x has shape .*\(J, d\) or \(A, I, J, d\)"),
        (GROUPED | {"u": (1, 3, 5), "alpha": None}, "A = 1 to match u"),
        (GROUPED | {"u": (4, 3, 5, 5)}, "flatten"),
        (ROWS | {"y": (3, 7)}, "S = 4 to match alpha"),
        (ROWS | {"u": None, "y": (4, 7, 7)}, "could be grouped .* or rows"),
        (ROWS | {"u": None, "alpha": None}, "both missing"),
        (ROWS | {"x": None}, "x is missing; give the points"),
        (ROWS | {"u": (4, 0)}, "u is empty"),
        (ROWS | {"x": ()}, "x has shape"),
    ],
)
def test_bad_shapes_are_named(shapes, message):
    with pytest.raises(ValueError, match=message):
        Dataset(**zeros(**shapes))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"u": np.zeros((4, 5), str)}, "u must hold real numbers"),
        ({"u": np.full((4, 5), "a")}, "u must hold real numbers"),
        ({"u": [[1, 2], [3]]}, "unequal length"),
        ({"y": np.ma.masked_equal(np.zeros((4, 7)), 0)}, "masked array"),
        ({"mask": np.full((4, 7), 0.5)}, "mask must be boolean"),
        ({"mask": np.zeros((4, 7))}, "False everywhere"),
        ({"mask": np.ones((4, 6))}, "mask has shape"),
        ({"u_shape": (2, 3)}, "6 sensors"),
        ({"u_shape": (-1, -5)}, "positive integers"),
    ],
)
def test_bad_values_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        Dataset(**zeros(**ROWS) | change)


@pytest.mark.parametrize("name", GROUPED)
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinite")])
def test_a_non_finite_value_is_located(name, value, word):
    arrays = zeros(**GROUPED)
    position = [size - 1 for size in GROUPED[name]]
    arrays[name][tuple(position)] = value
    with pytest.raises(ValueError) as raised:
        Dataset(**arrays)
    assert str(raised.value) == f"{name}{position} is {word}"


def test_only_padding_may_hold_nan():
    arrays = zeros(**ROWS | {"x": (4, 7, 2)}) | {"mask": np.ones((4, 7), bool)}
    arrays["mask"][1, 5] = False
    arrays["x"][1, 5] = arrays["y"][1, 5] = np.nan
    assert len(Dataset(**arrays)) == 4
    arrays["y"][2, 5] = np.nan
    with pytest.raises(ValueError, match=r"y\[2, 5\] is NaN"):
        Dataset(**arrays)


def test_take_follows_the_sample_numbers():
    a, i = np.arange(3.0)[:, None], np.arange(3.0)[None, :, None]
    data = Dataset(alpha=a, u=i, x=[0.0], y=3 * a[..., None] + i)
    taken = data.take(torch.tensor([7, 2]))
    assert [t.flatten().tolist() for t in (taken.alpha, taken.u, taken.y)] == [
        [2, 0],
        [1, 2],
        [7, 2],
    ]


def test_equal_rows_are_one_task():
    data = Dataset(alpha=[[0.0], [1.0], [-0.0], [1.001]], x=[0.0])
    assert data.task_ids().tolist() == [0, 1, 0, 2]
