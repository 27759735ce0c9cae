"""At most 2% of fresh samples from the training distribution are marked. `-s` shows the shares."""

import dataclasses
import itertools
import shlex

import numpy as np
import pytest
import torch

import mno_ext as mno
from mno_ext.cli import main
from mno_ext.problems import FAMILIES
from support_cases import KINDS, false_marks, held_out_marks, knowing, marked


@pytest.mark.parametrize(("runs", "seeds"), [(12, 10), (30, 6), (100, 3), (1000, 1), (10_000, 1)])
def test_of_many_kinds_of_data(runs, seeds):
    shares = {kind: [false_marks(kind, runs, seed, 500) for seed in range(seeds)] for kind in KINDS}
    every = np.array([*shares.values()])
    print(f"\n{runs} runs: mean {every.mean():.2%}, above 2% in {(every > 0.02).mean():.1%}")
    assert every.mean() < 0.005
    # A few runs can be unlucky, for example all in one half of their range.
    assert (every > 0.02).mean() <= (0.04 if runs < 100 else 0.01)
    assert all(np.median(each) <= 0.02 for each in shares.values()), shares


@pytest.mark.parametrize(
    "levels",
    [
        [[1, 2, 3]],
        [[1e-4, 1e-3, 1e-2]],
        [[0.1, 0.2, 0.5, 1, 5]],
        [[1, 2, 3]] * 2,
        [[0, 1, 2]] * 6,
        [[1, 2, 10], np.linspace(0, 1, 5), np.linspace(3, 4, 20)],
        [np.geomspace(1e-6, 1, 5)] * 3,
    ],
)
@pytest.mark.parametrize("scatter", [0, 1e-3])
def test_between_the_levels_of_a_sweep(levels, scatter):
    rng = np.random.default_rng(0)
    design = np.array([*itertools.product(*levels)], float).repeat(4, 0)
    design *= 1 + scatter * rng.uniform(-1, 1, design.shape)
    model, low, high = knowing({"alpha": design}), design.min(0), design.max(0)
    assert marked(model, alpha=rng.uniform(low, high, (500, len(levels)))) == 0
    assert marked(model, alpha=np.where(np.eye(len(levels)), 3 * high, high)) == 1


def test_a_few_tasks_with_many_inputs():
    rng = np.random.default_rng(0)
    model = knowing({"alpha": [[1.0], [2.0], [4.0]], "u": rng.normal(size=(3, 100, 4))})
    assert marked(model, alpha=[[1.0], [1.5], [3.0]], u=rng.normal(size=(3, 200, 4))) <= 0.02
    assert marked(model, alpha=[[6.0]], u=rng.normal(size=(1, 10, 4))) == 1


@pytest.mark.parametrize("kind", KINDS)
def test_no_training_sample_is_marked(kind):
    arrays = KINDS[kind](np.random.default_rng(0), 60)
    assert marked(knowing(arrays), **arrays) == 0


@pytest.mark.parametrize("family", FAMILIES)
def test_of_the_generated_families(family):
    def draw(tasks, seed, **options):  # the support does not depend on the solutions
        problem = FAMILIES[family]
        unsolved = lambda alpha, u, x: torch.zeros(len(u), x.shape[-2])  # noqa: E731
        problem = dataclasses.replace(problem, operator=unsolved)
        tasks, inputs = problem.counts(tasks, 5)
        return mno.problems.sample(problem, n_alpha=tasks, n_u=inputs, n_x=20, seed=seed, **options)

    test = draw(100, 99)
    for tasks in (20, 200):
        share = float(mno.unsupported(knowing(draw(tasks, tasks)), test).double().mean())
        print(family, tasks, share)
        assert share <= 0.02


PUBLIC = {
    "neuraloperator/darcy_train_16.pt": "--u x[sample,i,j] --y y[sample,i,j]",
    "neuraloperator/burgers_test_16.pt": "--u x[sample,i] --y y[sample,t,i]",
    "ckdmip/ckdmip_evaluation1_sw_fluxes_present_reduced.nc": "--alpha mu0[task] "
    "--x pressure_hl[input,level] --y flux_up_sw[input,task,level] "
    "--u temperature_hl[input,level] mole_fraction_fl[input,channel=:9,layer]",
    "magnet_hub/unit_test_data_ploss_at_450kWpm3.csv": "--alpha freq temp --u B_t_* --y ploss",
    "pina/holed_poisson.pt": "--alpha mu[sample,p] --x x[node,sample] y[node,sample] "
    "--y u[node,sample]",
}


@pytest.mark.parametrize("name", PUBLIC)
def test_of_public_data(name, public_data, tmp_path):
    out = tmp_path / "data.npz"
    assert (
        main(["convert", str(public_data / name), *shlex.split(PUBLIC[name]), f"--out={out}"]) == 0
    )
    data = mno.load_data(out)
    share = held_out_marks(data)
    if "darcy" in name:
        marks = mno.unsupported(knowing(data, torch.arange(100)), data)
        share = max(share, float(marks[100:].double().mean()))
    print(name, share)
    assert share <= 0.02
