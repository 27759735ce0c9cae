import numpy as np
import pytest
import torch

from mno_ext.data import Dataset
from mno_ext.data.batches import Batches, BatchShape

POINTS = 12


def labelled(tasks, shared, counts=None):
    """Each value tells its place: u is the sample, x the point, and y is 100 u + x."""
    samples, points = np.arange(len(tasks))[:, None], np.arange(POINTS)
    y = 100.0 * samples + points
    x = points if shared else np.tile(points, (len(tasks), 1))[..., None]
    mask = None if counts is None else points < counts[:, None]
    y = y if mask is None else np.where(mask, y, np.nan)
    return Dataset(alpha=tasks, u=samples, x=x, y=y, mask=mask)


def batches_of(data, shape, samples=None):
    samples = torch.arange(len(data)) if samples is None else samples
    where = {"device": torch.device("cpu"), "dtype": torch.float32}
    return Batches(data, samples, shape, lambda _, values: values, seed=0, **where)


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("fewest", [None, 1, 6])
@pytest.mark.parametrize("window", [4, 50])
def test_labels_match_and_every_sample_weighs_the_same(shared, fewest, window):
    rng = np.random.default_rng(0)
    tasks = rng.permutation(np.repeat(np.arange(5), [1, 2, 4, 5, 12]))
    counts = None if fewest is None else rng.permutation(np.arange(24) % (13 - fewest) + fewest)
    batches = batches_of(labelled(tasks, shared, counts), BatchShape(4, 4, window))
    weight = np.zeros((24, POINTS))
    for _ in range(1000):
        alpha, u, x, y, mask = (None if t is None else t.long().numpy() for t in batches.draw())
        assert alpha.shape == (4, 1, 1) and u.shape == (4, 4, 1)
        assert (alpha == tasks[u]).all()
        counted = np.ones(y.shape, bool) if mask is None else mask.astype(bool)
        assert (y == 100 * u + x[..., 0])[counted].all()
        np.add.at(weight, np.divmod(y[counted], 100), 1)
    weight /= weight.sum()
    np.testing.assert_allclose(weight.sum(1), 1 / 24, rtol=0.2)
    expected = np.full((24, 1), POINTS) if counts is None else counts[:, None]
    expected = (np.arange(POINTS) < expected) / expected
    np.testing.assert_allclose(weight.sum(0), expected.mean(0), rtol=0.2)


def test_only_the_given_samples_are_used():
    chosen = torch.tensor([9, 2, 5, 14, 7])
    batches = batches_of(labelled(np.arange(20) % 3, True), BatchShape(2, 2, 4), chosen)
    swept = torch.cat([batch.u.flatten() for batch in batches.sweep()])
    drawn = torch.cat([batches.draw().u.flatten() for _ in range(50)])
    assert sorted(swept.tolist()) == drawn.unique().tolist() == sorted(chosen.tolist())


@pytest.mark.parametrize(("tasks", "shape"), [(100, (32, 1)), (10, (8, 4)), (1, (1, 32))])
def test_the_batch_follows_the_hierarchy(tasks, shape):
    batches = batches_of(labelled(np.arange(100) % tasks, True), BatchShape(8, 4, 4))
    assert batches.draw().y.shape == (*shape, 4)
