import numpy as np
import pytest

from mno_ext.data import Dataset, load_data, save_data, split_data
from mno_ext.data.duplicates import row_ids

X = np.linspace(0, 1, 64)
SINES = np.sin(np.pi * np.arange(1, 4)[:, None] * X)


def printed(values, form):
    return np.char.mod(form, values).astype(float)


def ids(rows):
    return Dataset(u=rows, x=[0.0]).input_ids().tolist()


def grid(*axes):
    return np.stack(np.meshgrid(*axes), -1).reshape(-1, len(axes))


ROWS = {
    "one parameter": lambda r, n: r.uniform(0.01, 0.05, (n, 1)),
    "four parameters": lambda r, n: r.uniform(0.1, 2, (n, 4)),
    "signed": lambda r, n: r.normal(size=(n, 3)),
    "decades": lambda r, n: 10 ** r.uniform(-15, 5, (n, 2)),
    "an offset": lambda r, n: 300 + r.normal(size=(n, 2)),
    "a constant": lambda r, n: np.c_[r.random((n, 2)), np.full(n, np.pi)],
    "unlike sizes": lambda r, n: r.uniform(1, 2, (n, 12)) * 10.0 ** np.arange(-12, 12, 2),
    "labels": lambda r, n: np.c_[r.random(n), np.eye(3)[np.arange(n) % 3]],
    "functions": lambda r, n: r.normal(size=(n, 3)) @ SINES,
    "amplitudes": lambda r, n: 10 ** r.uniform(-12, 0, (n, 1)) * SINES[0],
    "pulses": lambda r, n: np.exp(-(((X - r.random((n, 1))) * 8) ** 2)),
    "halfway between six digits": lambda r, n: (100000.5 + 997 * np.arange(n)[:, None]) / 1e5,
}
ROUNDINGS = {
    "jitter": lambda r, v: v * (1 + 1e-12 * r.normal(size=v.shape)),
    "float32": lambda r, v: v.astype("f4"),
    "six digits": lambda r, v: printed(v * (1 + 1e-12 * r.normal(size=v.shape)), "%.6g"),
}


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("kind", ROWS)
def test_rounded_copies_are_the_same(kind, rounding):
    for seed in range(3):
        rng = np.random.default_rng(seed)
        rows = ROWS[kind](rng, 20)
        copies = ROUNDINGS[rounding](rng, np.tile(rows, (39, 1)))
        assert ids(np.r_[rows, copies]) == list(range(20)) * 40


@pytest.mark.parametrize("kind", ["four parameters", "labels", "functions"])
def test_absolute_noise_and_a_lone_copy(kind):
    rng = np.random.default_rng(0)
    rows = ROWS[kind](rng, 60)
    assert ids(np.r_[rows, rows + 1e-12 * rng.normal(size=rows.shape)]) == list(range(60)) * 2
    if kind != "labels":  # along one line, a single close pair may be chance
        assert ids(np.r_[rows, printed(rows[7:8], "%.6g")]) == [*range(60), 7]


@pytest.mark.parametrize("count", [3, 30, 300, 10000])
@pytest.mark.parametrize("kind", ROWS)
def test_distinct_rows_keep_their_ids(kind, count):
    for seed, dtype in enumerate(["f4", "f8"] * 2):
        rows = ROWS[kind](np.random.default_rng(seed), count).astype(dtype)
        assert ids(rows) == row_ids([rows]).tolist()


@pytest.mark.parametrize(
    "rows",
    [
        1.7e9 + np.arange(500.0)[:, None],
        1.7e9 + 1e-3 * np.arange(500.0)[:, None],
        1.7e9 + grid(np.arange(3.0), 86400 * np.arange(300.0)).sum(1, keepdims=True),
        grid(1e6 + 1e-4 * np.arange(50), np.arange(1.0, 6)),
        grid(1000 + 1e-3 * np.arange(3), np.linspace(0, 1, 9)),
        grid(1000 + 1e-3 * np.arange(200), [0, 1000.0]).sum(1, keepdims=True),
        grid([0, *10.0 ** np.arange(-20, 3)], [1.0, 2]),
        101325 + 1e-3 * np.random.default_rng(0).normal(size=(100, 3)) @ SINES,
        1 + 0.01 * np.eye(2000),
        np.linspace(1, 2, 200000)[:, None],
    ],
    ids=range(10),
)
def test_fine_differences_are_kept(rows):
    assert ids(rows) == list(range(len(rows)))


@pytest.mark.parametrize("in_memory", [True, False])
def test_a_split_holds_out_whole_tasks_despite_jitter(tmp_path, monkeypatch, in_memory):
    monkeypatch.setattr("mno_ext.data.files.SMALL_ARRAY_BYTES", 0)
    rng = np.random.default_rng(0)
    alpha, u = rng.uniform(0.1, 2, (20, 4)).repeat(40, 0), rng.normal(size=(800, 3)) @ SINES
    save_data(Dataset(alpha=ROUNDINGS["jitter"](rng, alpha), u=u, x=X, y=u), tmp_path / "a.h5")
    split = split_data(load_data(tmp_path / "a.h5", in_memory=in_memory))
    assert split.description == "2 held-out tasks of 20"
    assert split.validation.equal(split_data(Dataset(alpha=alpha, u=u, x=X)).validation)


def test_ids_follow_a_change_of_the_callers_array():
    alpha = np.arange(4.0)[:, None]
    data = Dataset(alpha=alpha, x=[0.0])
    assert data.task_ids().tolist() == [0, 1, 2, 3]
    alpha[2] = 0
    assert data.task_ids().tolist() == [0, 1, 0, 2]
