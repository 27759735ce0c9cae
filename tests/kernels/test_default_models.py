"""The models that `fit` chooses, on emulated GPUs of real sizes."""

import functools
import itertools
from types import SimpleNamespace

import pytest
import torch

import mno_ext as mno
from emulation.harness import GPUS, Gpu, emulated
from mno_ext.data.batches import BatchShape
from mno_ext.models import MLP
from mno_ext.ops import choice, crossover
from mno_ext.training import defaults, gpu_batch, spectral
from mno_ext.training.budget import Budget
from mno_ext.training.modal import layout
from oracle import assert_matches, lively, sample

PRECISIONS = ["emulated-float32", "emulated-tf32"]  # bf16 takes half the shared memory
SIZES = {"small": defaults.SMALL, "medium": defaults.MEDIUM, "large": defaults.LARGE}
KINDS = ["usual", "affine", "function", "no-u", "no-alpha", "channels", "own-points"]
# Stands for a dataset that is large enough for every batch, with 20 inputs for each task.
MANY = torch.arange(6000)
AMPLE = {"mask": None, "points": 5000, "task_ids": lambda: MANY // 20}

OTHER_GPUS = [Gpu(58, 99), Gpu(114, 227), Gpu(170, 99)]  # L4, H100 PCIe, RTX 5090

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
def default_model(size, kind, name):
    data = dataset(kind)
    return defaults.new_model(name, data, torch.arange(len(data)), {}, SIZES[size])


def default_step(gpu, size, kind, name="separable"):
    """The model, and the arguments of a step on its default batch."""
    data, model = dataset(kind), default_model(size, kind, name)
    batch = defaults.choose_recipe(model, data, MANY, SIZES[size]).batch
    ample = SimpleNamespace(**AMPLE, shared_points=data.shared_points)
    batch = gpu_batch.for_separable(model, batch, ample, MANY, gpu.multiprocessors)
    samples = batch.tasks, batch.inputs
    alpha = samples if kind == "no-u" else (batch.tasks, 1)
    inputs = sample(model, alpha, samples, samples if kind == "own-points" else (), batch.points)
    channels = [model.channels] if model.channels else []
    return model, (*inputs, torch.empty(*samples, batch.points, *channels))


def network_blocks(gpu, model, arguments):
    """Of the branches and of the point stage. The "native" back end raises if they do not fit."""
    with emulated().on(gpu, runs=False) as launches:
        model(*arguments).backward()
    forward, points, backward = (each.blocks for each in launches if each.kernel == "network")
    return min(forward, backward), points


@pytest.mark.parametrize(
    ("machine", "gpu"),
    [*((PRECISIONS[0], gpu) for gpu in GPUS.values()), (PRECISIONS[1], GPUS["RTX 3090 Ti"])],
    ids=[*GPUS, "tf32 in 99 KB"],
    indirect=["machine"],
)
def test_every_default_model_fits_and_fills(machine, gpu):
    """The manual says why the branches of some stay below."""
    cases = list(itertools.product(SIZES, KINDS))
    cases += itertools.product(SIZES, ["usual"], ["mno", "deeponet", "mionet"])
    for case in cases:
        branches, points = network_blocks(gpu, *default_step(gpu, *case))
        assert points >= gpu.multiprocessors, case
        is_limited = case[1] in ("affine", "own-points") or case[:2] == ("large", "channels")
        assert is_limited or branches >= gpu.multiprocessors - 1, case


@in_float32
@pytest.mark.parametrize(
    ("size", "kind", "blocks"),
    [
        ("small", "usual", [(131, 264), (107, 216), (84, 84)]),
        ("medium", "usual", [(131, 264), (107, 216), (83, 168)]),
        ("large", "usual", [(131, 132), (107, 108), (84, 84)]),
        ("large", "channels", [(75, 132), (41, 108), (56, 84)]),
        ("large", "affine", [(15, 132), (12, 108), (10, 84)]),
        ("large", "own-points", [(20, 132), (16, 108), (13, 168)]),
    ],
)
def test_the_block_counts_in_the_manual(machine, size, kind, blocks):
    assert [network_blocks(gpu, *default_step(gpu, size, kind)) for gpu in GPUS.values()] == blocks


@pytest.mark.parametrize(
    ("samples", "inputs", "points", "shape"),
    [
        pytest.param(1000, 20, 5000, (64, 8, 1728), id="few samples"),
        pytest.param(2400, 20, 300, (150, 8, 300), id="half of the samples, and all points"),
        pytest.param(6000, 1, 5000, (64, 8, 1728), id="a task for each sample"),
    ],
)
def test_the_data_bounds_a_batch(samples, inputs, points, shape):
    model, batch = default_model("large", "usual", "separable"), defaults.LARGE.batch
    changes = {"points": points, "task_ids": lambda: MANY // inputs, "shared_points": True}
    data = SimpleNamespace(**AMPLE | changes)
    assert gpu_batch.for_separable(model, batch, data, MANY[:samples], 108) == BatchShape(*shape)


def test_a_users_own_networks_get_no_more_work():
    data, batch = SimpleNamespace(**AMPLE, shared_points=True), defaults.LARGE.batch

    def grown(**own):
        return gpu_batch.for_separable(
            mno.SeparableMNO(3, 3, 3, (2, 2, 2), **own), batch, data, MANY, 108
        )

    assert grown(trunk=torch.nn.Linear(3, 2)) == batch
    assert grown(u_branch=torch.nn.Linear(3, 2)) == BatchShape(64, 8, 1728)


@in_float32
@pytest.mark.parametrize("size", ["medium", "large"])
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
        cases = [(kind, GPUS["A100"]) for kind in KINDS] + [("usual", gpu) for gpu in OTHER_GPUS]
        for kind, gpu in cases:
            assert min(network_blocks(gpu, *default_step(gpu, size, kind))) > 0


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
@pytest.mark.parametrize(
    ("grid", "fields"), [((64,), 1), ((256,), 1), ((32, 32), 1), ((64, 64), 12)]
)
def test_default_spectral_models_fit_and_fill(machine, gpu, grid, fields):
    x = torch.cartesian_prod(*(torch.arange(n) / n for n in grid)).view(-1, len(grid))
    nodes = [column.unique() for column in x.T]
    data = mno.Dataset(alpha=None, u=torch.rand(2, fields * len(x)), x=x, y=torch.rand(2, len(x)))
    cores, train = defaults.count_cores(torch.device("cuda")), torch.arange(2)
    model = spectral.new_model(data, train, {"nodes": nodes}, Budget(3600, None), cores)
    batch = spectral.choose_recipe(model, data, train, cores).batch
    batch = gpu_batch.for_spectral(model, batch, len(MANY), gpu.multiprocessors)
    h = torch.zeros(batch.tasks, *model.grid.padded, model.width, requires_grad=True)
    tasks, shifts = torch.zeros(batch.tasks, 1, 1), torch.zeros(batch.tasks, 1, 2 * model.width)
    multipliers = torch.zeros(1, 1, *model.grid.modes, 2, model.width)
    with emulated().on(gpu, runs=False) as launches:
        layer = tasks, multipliers, shifts, model.up[:1], model.down[:1]
        mno.ops.spectral_layers(h, *layer).sum().backward()
    blocks = [each.blocks for each in launches if each.kernel != "sum"]
    assert len(blocks) == 4 and min(blocks) >= 0.9 * gpu.multiprocessors


@both_precisions
@every_gpu
def test_the_widest_modal_networks_fit(machine, gpu):
    """Their samples are the point stage's points, and their modes its rows."""
    widest, samples = layout.WIDTHS[1], gpu_batch.TILE * gpu.multiprocessors
    precision = choice.PRECISIONS.index(machine.precision)
    layers = list(MLP(40, 1, widest, 3, "silu").parameters())[:-2]
    with emulated().on(gpu, runs=False) as launches:
        affine = 16 * round(layout.AFFINE_WIDTH * widest / 16), layout.AFFINE_DEPTH
        assert emulated().fits(*affine, precision, 0)
        rows, head = torch.zeros(1, samples, 40), torch.zeros(1, widest, 1, widest + 1)
        mno.ops.point_stage(rows, head, layers, activation="silu").sum().backward()
    assert [each.blocks for each in launches if each.kernel == "network"] == [
        gpu.multiprocessors
    ] * 2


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
