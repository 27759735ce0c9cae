"""What is held out stays out, and a fitted model knows what it has seen."""

import pytest
import torch

import mno_ext as mno
from mno_ext.training import Physics, calibrate, fit_with_history, seen
from run_cases import TINY, decay


def inputs_alone(count, seed):
    arrays = decay(1, count, seed=seed)
    return mno.Dataset(u=arrays["u"][0], x=arrays["x"], y=arrays["y"][0])


def test_a_saved_model_with_no_alpha_refuses_its_own_inputs(tmp_path):
    data = inputs_alone(60, seed=0)
    mno.save(mno.fit(data, steps=1, **TINY), tmp_path / "model")
    model = mno.load(tmp_path / "model")
    for same in (data, mno.Dataset(u=data.u.float(), x=data.x, y=data.y)):
        with pytest.raises(ValueError, match="inputs were used to train"):
            calibrate(model, same)
    with pytest.raises(ValueError, match="inputs were used to train"):
        mno.fit(data, model, steps=1, coverage=0.9)
    assert calibrate(model, inputs_alone(30, seed=1)).count == 30


def test_the_record_stays_bounded_over_several_fits(monkeypatch):
    monkeypatch.setattr(seen, "MAX_SEEN", 20)
    first, second = inputs_alone(60, seed=0), inputs_alone(60, seed=1)
    model = mno.fit(second, mno.fit(first, steps=1, **TINY), steps=1, progress=False)
    assert len(model.seen.units) == 20 and model.seen.is_partial
    for data in (first, second):
        with pytest.raises(ValueError, match="were used to train"):
            calibrate(model, data)


def test_tasks_on_a_large_offset_are_told_apart():
    old, new = (decay(60, seed=seed) for seed in (0, 1))
    old, new = (mno.Dataset(**each | {"alpha": each["alpha"] + 1e9}) for each in (old, new))
    model = mno.fit(old, steps=1, coverage=0.9, **TINY)
    assert model.bands.count == 20 and calibrate(model, new).count == 60
    with pytest.raises(ValueError, match="were used to train"):
        calibrate(model, old)


@pytest.mark.parametrize(("tasks", "column", "coverage"), [(60, 0, 0.9), (3, 1, None)])
def test_a_residual_on_the_labelled_data_gets_only_its_training_part(tasks, column, coverage):
    data, drawn = mno.Dataset(**decay(tasks)), []

    def residual(model, *batch):
        drawn.append(batch[column])
        return model(*batch)

    physics = Physics(residual, data)
    _, history = fit_with_history(data, steps=3, physics=physics, coverage=coverage, **TINY)
    assert torch.isin(torch.cat(drawn), data.take(history.split.train)[column]).all()


def test_unlabelled_tasks_cannot_calibrate():
    other = mno.Dataset(**decay(seed=1))
    physics = Physics(lambda model, *batch: model(*batch), other)
    model = mno.fit(mno.Dataset(**decay()), steps=1, physics=physics, **TINY)
    with pytest.raises(ValueError, match="were used to train"):
        calibrate(model, other)


def test_adapting_to_data_beyond_the_clip_is_not_silent():
    arrays = decay()
    model = mno.fit(mno.Dataset(**arrays), steps=1, clip=2.0, **TINY)
    with pytest.raises(ValueError, match="would cut off most of y"):
        mno.fit(mno.Dataset(**arrays | {"y": 100 * arrays["y"]}), model, steps=1)
    assert model.scaling.y.high <= 2
    with pytest.warns(UserWarning, match="a clip of 2 cuts off"):
        mno.fit(mno.Dataset(**arrays | {"y": 2 * arrays["y"]}), model, steps=1)


def test_a_missing_gpu_is_named():
    with pytest.raises(ValueError, match="no GPU cuda:99"):
        mno.fit(mno.Dataset(**decay()), steps=1, device="cuda:99")
