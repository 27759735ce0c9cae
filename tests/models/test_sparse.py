"""Pruning, and a theta given by its non-zeros."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import mno_ext as mno
from oracle import sample
from zoo import LOSS_STEP, assert_near, gradients, inputs, make, new, runs


def coo(indices, values, shape=(2, 3, 4)):
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False)


@pytest.mark.parametrize("kind", ["separable", "deeponet"])
@pytest.mark.parametrize("density", [1e-9, 0.5, 1.0])
def test_pruning_keeps_the_largest_entries_in_a_new_model(kind, density):
    model = make(kind, channels=2)
    before, sparse = copy.deepcopy(model.state_dict()), model.pruned(density)
    count = max(1, round(density * model.theta.numel()))
    assert type(sparse) is type(model) and sparse.theta.shape == (count,)

    zeroed = copy.deepcopy(model)
    kept = model.theta.abs() >= model.theta.abs().flatten().topk(count).values[-1]
    zeroed.theta.data *= kept
    given = *inputs(model), torch.randn(2, 3, 5, 2)
    with runs(LOSS_STEP):
        (loss := sparse(*given)).backward()
    (expected := zeroed(*given)).backward()
    assert_near([loss, sparse.theta.grad], [expected, zeroed.theta.grad[kept]])

    torch.optim.SGD(sparse.parameters(), 1.0).step()
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())


def test_density_is_always_of_the_whole_tensor():
    model = make()
    twice, once = model.pruned(0.5).pruned(0.25), model.pruned(0.25)
    assert torch.equal(twice.pattern.indices, once.pattern.indices)
    assert torch.equal(twice.theta, once.theta)
    assert len(once.pruned(1.0).theta) == 6


@pytest.mark.parametrize("density", [0, -0.1, 1.5, float("nan")])
def test_a_density_out_of_range(density):
    with pytest.raises(ValueError, match="density"):
        new().pruned(density)


@pytest.mark.parametrize("kind", ["mno", "mionet"])
def test_a_model_without_theta_cannot_be_pruned(kind):
    with pytest.raises(ValueError, match="no theta"):
        new(kind).pruned(0.5)


@pytest.mark.parametrize("count", [0, 1, 60])
def test_indices_in_any_order_and_repeated_ones_add(count):
    torch.manual_seed(0)
    indices = torch.stack([torch.randint(rank, (count,)) for rank in (2, 3, 4)])
    theta = coo(indices, torch.randn(count))
    sparse, dense = make(theta=theta), make(theta=theta.to_dense())
    given = inputs(dense)
    torch.testing.assert_close(sparse(*given), dense(*given), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("index", [(2, 0, 0), (0, 3, 0), (0, 0, 4), (0, -1, 0), (0, 0, 2**32)])
def test_an_index_out_of_range_is_refused(index):
    indices = torch.tensor([(1, 1, 1), index]).T
    with pytest.raises(ValueError, match=r"\(non-zero 1\) is out of range for ranks \(2, 3, 4\)"):
        new(theta=coo(indices, torch.ones(2)))
    model = new().pruned(2 / 24)
    with pytest.raises(ValueError, match="out of range"):
        model.load_state_dict(model.state_dict() | {"pattern.indices": indices})


def test_a_state_dict_brings_its_own_pattern():
    model = make().pruned(0.3)
    other = new().pruned(0.3)
    assert not torch.equal(model.pattern.indices, other.pattern.indices)
    other.load_state_dict(model.state_dict())
    given = inputs(model)
    assert torch.equal(other(*given), model(*given))


class LargestTensor(TorchDispatchMode):
    entries = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor) and not (each.is_meta or each.is_sparse):
                self.entries = max(self.entries, each.numel())
        return result


def test_a_million_non_zeros_never_form_the_dense_tensor(tmp_path):
    """Dense, this theta would take 275 GB."""
    torch.manual_seed(0)
    ranks, count = (4096,) * 3, 10**6
    theta = coo(torch.randint(4096, (3, count)), torch.randn(count) / 16, ranks)
    with LargestTensor() as largest:
        model = new(ranks=ranks, theta=theta)
        alpha, u, x = sample(model, (2,), (2,), points=8)
        target = torch.ones(2, 8)
        with runs(LOSS_STEP):
            (loss := model(alpha, u, x, target)).backward()
        slope = model.theta.grad.clone()
        torch.optim.SGD([model.theta], 0.1 / float(slope.square().sum())).step()
        mno.save(model, tmp_path / "model.safetensors")
        loaded = mno.load(tmp_path / "model.safetensors")
        after = loaded(alpha, u, x, target)
    assert largest.entries < 30 * count
    assert (tmp_path / "model.safetensors").stat().st_size < 30 * count
    assert after == model(alpha, u, x, target) < loss

    p, k, n = theta._indices()
    terms = model.alpha_branch(alpha)[:, p] * model.u_branch(u)[:, k] * model.theta
    y = torch.zeros(2, 4096).index_add(1, n, terms) @ model.trunk(x).T
    expected = (y - target).square().mean()
    assert_near([after, gradients(after, loaded)[0]], [expected, gradients(expected, model)[0]])
