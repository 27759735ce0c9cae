"""Data on disk equals data in memory, and is read and written in bounded pieces."""

import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mno_ext.data import (
    Dataset,
    dataset,
    files,
    load_data,
    save_arrays,
    save_data,
    split_data,
    stored,
    write_arrays,
)
from mno_ext.data.conversion import Request, convert, parts

LAYOUTS = {
    "grouped": {"alpha": (9, 2), "u": (9, 4, 3), "x": (9, 4, 5, 2), "y": (9, 4, 5, 2)},
    "shared": {"alpha": (9, 2), "u": (1, 4, 3), "x": (5, 2), "y": (9, 4, 5), "mask": (9, 4, 5)},
    "rows": {"alpha": (36, 2), "u": (36, 3), "x": (36, 5, 1), "y": (36, 5), "mask": (36, 5)},
}


def draw(layout):
    rng = np.random.default_rng(0)
    arrays = {name: rng.normal(size=shape) for name, shape in LAYOUTS[layout].items()}
    if "mask" in arrays:
        arrays["mask"] = arrays["mask"] > 0
        arrays["y"][~arrays["mask"]] = np.nan
    return arrays


def assert_same(one, other):
    torch.testing.assert_close(one._asdict(), other._asdict(), rtol=0, atol=0, equal_nan=True)


@pytest.fixture(scope="module", params=LAYOUTS)
def pair(request, tmp_path_factory):
    path, data = tmp_path_factory.mktemp("disk") / "a.h5", Dataset(**draw(request.param))
    save_data(data, path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "SMALL_ARRAY_BYTES", 0)
        patch.setattr(dataset, "CHUNK_VALUES", 30)
        yield data, load_data(path, in_memory=False)


@settings(derandomize=True, deadline=None, database=None, max_examples=15)
@given(st.lists(st.integers(0, 35), max_size=20), st.sampled_from([0, 100, 10**5]), st.booleans())
def test_any_samples_in_any_order(pair, samples, gap, short_reads):
    data, on_disk = pair
    samples = torch.tensor(samples, dtype=torch.long)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stored, "_GAP_BYTES", gap)
        patch.setattr(stored, "_READ_BYTES", 200 if short_reads else 10**6)
        assert_same(on_disk.take(samples), data.take(samples))


@pytest.mark.parametrize("name", ["copy.h5", "copy.npz"])
def test_splits_blocks_and_copies(pair, tmp_path, name):
    data, on_disk = pair
    assert on_disk.on_disk and not data.on_disk and on_disk.y.shape == data.y.shape
    for use in (np.asarray, torch.as_tensor, torch.mean, lambda y: y[0], lambda y: y.mean()):
        with pytest.raises((TypeError, AttributeError, RuntimeError, ValueError)):
            use(on_disk.y)
    assert split_data(on_disk).validation.tolist() == split_data(data).validation.tolist()
    assert on_disk.point_counts().tolist() == data.point_counts().tolist()
    assert_same(on_disk.block(30, 99), data.take(torch.arange(30, 36)))
    save_data(on_disk, tmp_path / name)
    assert_same(load_data(tmp_path / name).block(0, 36), data.block(0, 36))


def test_a_nan_on_disk_is_located(tmp_path, monkeypatch):
    monkeypatch.setattr(dataset, "CHUNK_VALUES", 30)
    arrays = draw("grouped")
    arrays["y"][7, 2, 3, 1] = np.nan
    save_arrays(arrays, tmp_path / "a.h5")
    with pytest.raises(ValueError, match=r"a.h5: y\[7, 2, 3, 1\] is NaN"):
        load_data(tmp_path / "a.h5", in_memory=False)


@pytest.mark.parametrize("name", ["a.h5", "a.npz"])
def test_an_unfinished_file_never_appears(tmp_path, name):
    with pytest.raises(ValueError, match="got only 6 values"), write_arrays(tmp_path / name) as out:
        out.declare("y", (4, 3), float)
        out.append("y", np.ones((2, 3)))
    with pytest.raises(ValueError, match="do not fit"), write_arrays(tmp_path / name) as out:
        out.declare("y", (4, 3), float)
        out.append("y", np.ones((3, 4)))
    with pytest.raises(ValueError, match="the disk has"), write_arrays(tmp_path / name) as out:
        out.declare("y", (10**9, 10**9), float)
    assert not list(tmp_path.iterdir())


def test_memory_stays_far_below_the_size_of_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "BLOCK_VALUES", 1 << 16)
    monkeypatch.setattr(dataset, "CHUNK_VALUES", 1 << 16)
    monkeypatch.setattr(files, "IN_MEMORY_BYTES", 1 << 20)
    tensor = np.random.default_rng(0).random((512, 32, 256), np.float32)
    save_arrays({"tensor": tensor}, tmp_path / "a.h5")
    request = Request(u=["tensor[sample,0,x]"], y=["tensor[sample,t,x]"])
    tracemalloc.start()  # sees numpy's memory, through which every read goes
    try:
        convert([tmp_path / "a.h5"], tmp_path / "b.h5", request)
        data = load_data(tmp_path / "b.h5")
        train = split_data(data).train
        count = sum(len(chunk.y) for chunk in data.chunks(train))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert data.on_disk and count == len(train) > 400 and peak < tensor.nbytes / 4
