import numpy as np
import pytest

from mno_ext.data import Dataset, split_data


def pairs(tasks, inputs):
    """Shuffled rows with these task and input labels."""
    tasks, inputs = (a.ravel() for a in np.broadcast_arrays(tasks, inputs))
    order = np.random.default_rng(0).permutation(len(tasks))
    return Dataset(alpha=tasks[order], u=inputs[order, None], x=[0.0])


def column(count):
    return np.arange(count)[:, None]


@pytest.mark.parametrize(
    ("data", "held_out"),
    [
        (pairs(column(30), np.arange(150).reshape(30, 5)), "tasks"),
        (pairs(column(30), np.arange(20)), "tasks and inputs"),
        (pairs(column(30), np.arange(3)), "tasks"),
        (pairs(column(3), np.arange(40)), "inputs"),
        (pairs(0, np.arange(90) % 30), "inputs"),
        (pairs(np.arange(90) % 30, np.arange(90) % 30), "tasks"),
        (pairs(*np.random.default_rng(0).integers(60, size=(2, 400))), "tasks and inputs"),
        (Dataset(alpha=np.arange(60) % 20, x=[0.0]), "tasks"),
        (Dataset(alpha=np.arange(40) % 20, u=np.arange(80).reshape(40, 2, 1), x=[0.0]), "tasks"),
        (Dataset(u=column(2), x=[0.0]), "inputs"),
    ],
)
@pytest.mark.parametrize("seed", range(3))
def test_nothing_held_out_is_seen_in_training(data, held_out, seed):
    split = split_data(data, seed)
    assert split.held_out == held_out
    assert len(split.train) >= len(data) / 2 and len(split.validation) > 0
    train, validation = data.take(split.train), data.take(split.validation)
    for kind, name in (("tasks", "alpha"), ("inputs", "u")):
        if kind in held_out:
            assert f"held-out {kind}" in split.description
            assert not np.isin(getattr(validation, name), getattr(train, name)).any()


def test_a_task_with_most_of_the_data_stays_in_training():
    data = pairs(np.minimum(np.arange(200), 9), np.arange(200))
    assert all(len(split_data(data, seed).train) == 198 for seed in range(20))


def test_copies_of_one_sample_cannot_be_split():
    with pytest.raises(ValueError, match="two different"):
        split_data(pairs(np.zeros(10), 0))
