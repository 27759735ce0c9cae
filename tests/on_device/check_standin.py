"""The stand-in itself: it must notice what the other tests rely on it to notice."""

import pytest
import torch

from emulation.harness import GPUS

FAULTS = {
    "mixed operands": lambda t: t + torch.ones(3),
    "a stacked CPU scalar": lambda t: torch.stack([t[0], torch.ones(())]),
    "a CPU tensor that is written": lambda t: torch.ones(()).add_(t[0]),
    "a CUDA index into a CPU tensor": lambda t: torch.ones(3)[t.long()],
    "a CPU index for index_select": lambda t: t.index_select(0, torch.tensor([1])),
    "numpy": lambda t: t.numpy(),
    "a CPU generator": lambda t: t.normal_(generator=torch.Generator()),
    "a product of integers": lambda t: t.long()[None] @ t.long()[:, None],
}
WAITS = {
    "item": lambda t: t[0].item(),
    "bool": lambda t: bool(t.any()),
    "tolist": lambda t: t.tolist(),
    "cpu": lambda t: t.cpu(),
    "nonzero": lambda t: t.nonzero(),
    "unique": lambda t: t.unique(),
    "a mask": lambda t: t[t > 0],
    "a CPU index": lambda t: t[torch.tensor([1])],
    "a list": lambda t: t[[0, 1]],
    "a pageable copy": lambda t: torch.ones(3).to(t.device, non_blocking=True),
    "a checked factorisation": lambda t: torch.linalg.cholesky(t.diag()),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_noticed(fault, standin):
    with pytest.raises(AssertionError, match="CUDA would refuse"), standin.gpu():
        FAULTS[fault](torch.ones(3, device="cuda"))


@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_is_counted(wait, standin):
    with standin.gpu():
        tensor = torch.ones(3, device="cuda")
        with standin.counting(GPUS["H100"]) as counts:
            WAITS[wait](tensor)
    assert counts.waits


def test_views_are_free_and_nothing_else_waits(standin):
    with standin.gpu(), standin.counting(GPUS["H100"]) as counts:
        tensor = torch.eye(2).pin_memory().to("cuda", non_blocking=True)
        torch.linalg.cholesky_ex(tensor.T[None].expand(3, -1, -1) * torch.tensor(2.0))
    assert counts.operations.total() == 3 and not counts.waits


def test_a_block_that_stays_on_the_cpu_fails(standin):
    with pytest.raises(AssertionError, match="nothing ran"), standin.gpu():
        torch.ones(3).sum()
