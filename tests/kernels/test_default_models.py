"""The models that `fit` chooses, on emulated GPUs of real sizes."""

import functools
import itertools

import pytest
import torch

import mno_ext as mno
from emulation.harness import GPUS, Gpu, emulated
from mno_ext.models import MLP
from mno_ext.ops import choice, crossover
from mno_ext.training import defaults, spectral
from mno_ext.training.budget import Budget
from mno_ext.training.modal import layout
from oracle import assert_matches, lively, sample

PRECISIONS = ["emulated-float32", "emulated-tf32"]  # bf16 takes half the shared memory
SIZES = {"small": defaults.SMALL, "medium": defaults.MEDIUM, "large": defaults.LARGE}
KINDS = ["usual", "affine", "function", "no-u", "no-alpha", "channels", "own-points"]
# Stands for the samples of a dataset that is large enough for every size.
MANY = torch.arange(defaults.FEW_SAMPLES)

both_precisions = pytest.mark.parametrize("machine", PRECISIONS, indirect=True)
in_float32 = pytest.mark.parametrize("machine", PRECISIONS[:1], indirect=True)
every_gpu = pytest.mark.parametrize("gpu", GPUS.values(), ids=GPUS)


@functools.cache
def dataset(kind):
    """Each kind leads `defaults.new_model` to other sizes."""
    random = functools.partial(torch.rand, generator=torch.Generator().manual_seed(0))
    tasks, inputs = 4, 32
    alpha = random(tasks, 200 if kind == "function" else 3)
    u = random(tasks, inputs, 5) @ random(5, 128)
    x = random(tasks, inputs, 100, 2) if kind == "own-points" else random(400, 2)
    y = random(tasks, inputs, x.shape[-2], *([3] if kind == "channels" else []))
    if kind == "affine":
        y = u @ random(128, len(x))
    if kind.startswith("no-"):
        rows = {"alpha": random(128, 3)} if kind == "no-u" else {"u": u.flatten(0, 1)}
        return mno.Dataset(**{"alpha": None, "u": None} | rows, x=x, y=y.flatten(0, 1))
    return mno.Dataset(alpha=alpha, u=u, x=x, y=y)


@functools.cache
def default_step(size, kind, name="separable"):
    """The model, and the arguments of a step on its default batch."""
    data = dataset(kind)
    model = defaults.new_model(name, data, torch.arange(len(data)), {}, SIZES[size])
    batch = defaults.choose_recipe(model, data, MANY, SIZES[size]).batch
    samples = batch.tasks, batch.inputs
    alpha = samples if kind == "no-u" else (batch.tasks, 1)
    inputs = sample(model, alpha, samples, samples if kind == "own-points" else (), batch.points)
    channels = [model.channels] if model.channels else []
    return model, (*inputs, torch.zeros(*samples, batch.points, *channels))


def network_blocks(gpu, model, arguments):
    """Of the branches and of the point stage. The "native" back end raises if they do not fit."""
    with emulated().on(gpu, runs=False) as launches:
        model(*arguments).backward()
    branches, points, backward = (each.blocks for each in launches if each.kernel == "network")
    assert branches == backward
    return branches, points


@both_precisions
@every_gpu
def test_every_default_model_fits_and_spreads_its_points(machine, gpu):
    """Past half of the multiprocessors, cutting each piece in two would need a second wave."""
    cases = list(itertools.product(SIZES, KINDS))
    cases += itertools.product(SIZES, ["usual"], ["mno", "deeponet", "mionet"])
    for case in cases:
        _, points = network_blocks(gpu, *default_step(*case))
        assert points > gpu.multiprocessors / 2, case


@in_float32
@pytest.mark.parametrize(
    ("size", "branches", "points"),
    [("small", 18, (128, 128, 64)), ("medium", 34, (192, 192, 96)), ("large", 36, (128, 64, 64))],
)
def test_the_block_counts_in_the_manual(machine, size, branches, points):
    found = [network_blocks(gpu, *default_step(size, "usual")) for gpu in GPUS.values()]
    assert found == [(branches, count) for count in points]


@in_float32
@pytest.mark.parametrize("size", SIZES)
def test_auto_takes_the_kernels_at_the_default_batch(machine, size, monkeypatch):
    def by_the_rules_for_a_gpu(rule):
        def elsewhere(argument):
            if isinstance(argument, list):
                return [*map(elsewhere, argument)]
            return argument.to("meta") if isinstance(argument, torch.Tensor) else argument

        return lambda *arguments: rule(*map(elsewhere, arguments))

    for name in ("samples_faster", "points_faster"):
        monkeypatch.setattr(crossover, name, by_the_rules_for_a_gpu(getattr(crossover, name)))
    with mno.backend("auto"):
        for kind in KINDS:
            assert min(network_blocks(GPUS["RTX 3090 Ti"], *default_step(size, kind))) > 0


@pytest.mark.parametrize(
    ("machine", "gpu", "widths", "x"),
    [
        ("emulated-float32", "RTX 3090 Ti", defaults.LARGE.width, ()),
        ("emulated-tf32", "RTX 3090 Ti", defaults.LARGE.width, ()),
        ("emulated-float32", "RTX 3090 Ti", defaults.MEDIUM.width, (1, 2)),
        ("emulated-float32", "A100", defaults.MEDIUM.width, (1, 2)),
        ("emulated-float32", "H100", defaults.MEDIUM.width, ()),
    ],
    indirect=["machine"],
)
def test_the_default_widths_agree_with_float64(machine, gpu, widths, x):
    model = lively(mno.SeparableMNO(3, 7, 2, (2, 5, 6), widths, (1, 2, 3), fourier_features=1))
    with emulated().on(GPUS[gpu]):
        assert_matches(machine, model, sample(model, (1, 1), (1, 2), x, 19), x_gradient=False)


@both_precisions
@every_gpu
@pytest.mark.parametrize(("grid", "fields"), [((256,), 1), ((32, 32), 1), ((64, 64), 12)])
def test_default_spectral_models_fit_and_fill(machine, gpu, grid, fields):
    x = torch.cartesian_prod(*(torch.arange(n) / n for n in grid)).view(-1, len(grid))
    nodes = [column.unique() for column in x.T]
    data = mno.Dataset(alpha=None, u=torch.rand(2, fields * len(x)), x=x, y=torch.rand(2, len(x)))
    cores, train = defaults.count_cores(torch.device("cuda")), torch.arange(2)
    model = spectral.new_model(data, train, {"nodes": nodes}, Budget(3600, None), cores)
    batch = spectral.choose_recipe(model, data, train, cores).batch
    h = torch.zeros(batch.tasks, *model.grid.padded, model.width, requires_grad=True)
    tasks, shifts = torch.zeros(batch.tasks, 1, 1), torch.zeros(batch.tasks, 1, 2 * model.width)
    multipliers = torch.zeros(1, 1, *model.grid.modes, 2, model.width)
    with emulated().on(gpu, runs=False) as launches:
        layer = tasks, multipliers, shifts, model.up[:1], model.down[:1]
        mno.ops.spectral_layers(h, *layer).sum().backward()
    blocks = [each.blocks for each in launches if each.kernel != "sum"]
    assert len(blocks) == 4 and min(blocks) >= 0.75 * gpu.multiprocessors


@both_precisions
@every_gpu
def test_the_widest_modal_networks_fit(machine, gpu):
    """Their samples are the point stage's points, and their modes its rows."""
    widest, batch = layout.WIDTHS[1], layout.RECIPE.batch
    precision = choice.PRECISIONS.index(machine.precision)
    layers = list(MLP(40, 1, widest, 3, "silu").parameters())[:-2]
    with emulated().on(gpu, runs=False) as launches:
        affine = 16 * round(layout.AFFINE_WIDTH * widest / 16), layout.AFFINE_DEPTH
        assert emulated().fits(*affine, precision, 0)
        rows, head = torch.zeros(1, batch.inputs, 40), torch.zeros(1, widest, 1, widest + 1)
        mno.ops.point_stage(rows, head, layers, activation="silu").sum().backward()
    assert [each.blocks for each in launches if each.kernel == "network"] == [32, 32]


@in_float32
def test_the_depths_in_the_manual(machine):
    def deepest(gpu, width):
        with emulated().on(gpu):
            return sum(emulated().fits(width, depth, 0, 0) for depth in range(1, 20))

    found = [[deepest(gpu, width) for width in (64, 128, 256)] for gpu in GPUS.values()]
    assert found == [[16, 16, 10], [16, 15, 6], [15, 8, 3]]


@in_float32
@pytest.mark.usefixtures("any_model_will_do")
def test_fit_says_once_what_runs_in_plain_torch_and_why(machine, capsys):
    options = {"steps": 3, "ranks": (2, 2, 2), "depth": 2}
    with emulated().on(Gpu(1, 16)), mno.backend("auto"):
        _, history = mno.training.fit_with_history(dataset("usual"), width=70, **options)
    why = "2 layers of width 70 do not fit the GPU's shared memory"
    said = [line for line in capsys.readouterr().err.splitlines() if "Plain torch" in line]
    assert [line[line.index("Plain") :] for line in said] == [
        f"Plain torch runs the {stage} stage: {why}." for stage in ("sample", "point")
    ]
    assert history.settings["plain_torch"] == {"the sample stage": why, "the point stage": why}
