import weakref

import numpy as np
import pytest
import torch

import mno_ext as mno
from mno_ext.data import dataset, stream, subsets
from mno_ext.data.batches import Batches, BatchShape
from mno_ext.training import Interrupted, fit_with_history
from run_cases import TINY, decay, error, same_bits, signal_at


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.setattr("mno_ext.data.files.SMALL_ARRAY_BYTES", 0)

    def stored(arrays):
        mno.save_data(mno.Dataset(**arrays), tmp_path / "data.h5")
        return mno.load_data(tmp_path / "data.h5", in_memory=False)

    return stored


def shrink(monkeypatch, buffer):
    monkeypatch.setattr(stream, "BUFFER_VALUES", buffer)
    monkeypatch.setattr(stream, "VALUES_PER_STEP", buffer // 32)
    monkeypatch.setattr(subsets, "SUBSET_VALUES", buffer // 4)
    monkeypatch.setattr(dataset, "CHUNK_VALUES", buffer // 8)


def masked(arrays, own_points):
    mask = np.random.default_rng(0).random(arrays["y"].shape) < 0.8
    x = np.broadcast_to(arrays["x"], (*mask.shape, 1)).copy() if own_points else arrays["x"]
    return arrays | {"x": x, "y": np.where(mask, arrays["y"], np.nan), "mask": mask}


@pytest.mark.parametrize("own_points", [False, True])
def test_a_small_file_on_disk_trains_as_in_memory(stored, own_points):
    arrays = masked(decay(), own_points)
    data = stored(arrays)
    assert not isinstance(data.mask, torch.Tensor)
    same_bits(mno.fit(data, steps=5, **TINY), mno.fit(mno.Dataset(**arrays), steps=5, **TINY))


@pytest.mark.parametrize("own_points", [False, True])
def test_a_file_sorted_by_task_trains_in_bounded_reads_and_resumes(
    stored, own_points, monkeypatch, tmp_path
):
    arrays = decay(400, 8, 30)
    order = arrays["alpha"][:, 0].argsort()
    arrays |= {name: arrays[name][order] for name in ("alpha", "u", "y")}
    data, sizes, read = stored(masked(arrays, own_points)), [], dataset.read_rows
    shrink(monkeypatch, buffer := 20_000)
    monkeypatch.setattr(dataset, "read_rows", lambda *a: sizes.append((r := read(*a)).numel()) or r)
    options = TINY | {"steps": 100, "clip": 3.0}
    model, history = fit_with_history(data, **options)
    assert history.settings["streamed"] and max(sizes) <= buffer < data.y.shape.numel() / 4
    assert error(model, decay(seed=1)) < 0.02

    options |= {"checkpoint": tmp_path / "checkpoint", "resume": True}
    with signal_at(75), pytest.raises(Interrupted):
        mno.fit(data, **options)
    same_bits(mno.fit(data, **options), model)


def test_the_buffer_is_bounded_mixes_tasks_and_weighs_samples_alike(stored, monkeypatch):
    samples, points = np.arange(800.0).reshape(100, 8, 1), np.arange(8.0)
    data = stored({"alpha": np.arange(100), "u": samples, "x": points, "y": 10 * samples + points})
    shrink(monkeypatch, 2560)
    alive, train = weakref.WeakSet(), torch.arange(800)[torch.arange(800) // 8 % 10 != 3]
    shape, where = BatchShape(8, 4, 4), {"device": torch.device("cpu"), "dtype": torch.float32}

    def stage(segment, rows, seed):
        alive.add(batches := Batches(segment, rows, shape, lambda _, v: v, seed=seed, **where))
        return batches

    batches, drawn, spreads = stream.StreamedBatches(data, train, shape, stage, seed=0), [], []
    for _ in range(920):
        alpha, u, x, y, _ = batches.draw()
        assert (alpha == u // 8).all() and (y == 10 * u + x[:, 0]).all()
        assert sum(map(len, alive)) <= 256
        drawn.append(u.long().flatten())
        spreads.append(alpha.std())
    counts = torch.cat(drawn).bincount(minlength=800)
    assert counts.nonzero()[:, 0].equal(train)
    assert counts[train].float().std() < 0.25 * counts[train].float().mean()
    assert torch.stack(spreads).mean() > 25  # 29 if drawn from all tasks
