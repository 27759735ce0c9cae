"""The processes that train one model together; usually there is just one."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

Value = TypeVar("Value")


class Processes:
    """Every process must make the same calls in the same order. Rank 0 leads, and alone writes.

    `group` carries the small messages, on the CPU, so that no step waits for a GPU to agree.
    """

    def __init__(self, group: Any = None) -> None:
        self.group = group
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()

    def wrap(self, module: nn.Module) -> nn.Module:
        """`module` with the leader's weights, and with gradients averaged over all processes."""
        if self.group is None:
            return module
        device = next(module.parameters()).device
        return nn.parallel.DistributedDataParallel(
            module, device_ids=[device] if device.type == "cuda" else None
        )

    def shard(self, samples: Tensor, tasks: Tensor) -> Tensor:
        """This process's part of `samples`. Tasks stay together, but for one at each border."""
        if self.group is None:
            return samples
        if len(samples) < self.size:
            raise ValueError(f"{self.size} processes cannot share {len(samples)} training samples")
        return samples[tasks[samples].argsort(stable=True)].tensor_split(self.size)[self.rank]

    def gather(self, value: Value) -> list[Value]:
        """Every process's value, by rank. Tensors in it must be on the CPU."""
        values = [value] * self.size
        if self.group is not None:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def lead(self, work: Callable[[], Value]) -> Value:
        """Only the leader calls `work`. Every process gets its result, or its refusal."""
        if self.group is None:
            return work()
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = work()
            except (ValueError, OSError) as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, src=0, group=self.group)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    def largest(self, *values: float) -> list[float]:
        return self._reduce(values, dist.ReduceOp.MAX) if self.group else list(values)

    def mean(self, *values: float) -> list[float]:
        shares = [value / self.size for value in values]
        return self._reduce(shares, dist.ReduceOp.SUM) if self.group else shares

    def _reduce(self, values: Any, operation: Any) -> list[float]:
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, operation, group=self.group)
        return tensor.tolist()

    def align(self, parameters: list[Tensor]) -> None:
        """Take the leader's values: unlike processors round the same update differently."""
        if self.group is not None:
            for parameter in parameters:
                dist.broadcast(parameter.detach(), src=0)


def local_device(device: torch.device, distributed: bool) -> torch.device:
    """`device` with the number of its GPU: under torchrun, that of this process on its node."""
    if device.type != "cuda":
        return device
    index, count = device.index, torch.cuda.device_count()
    if index is None and distributed:
        index = int(os.environ.get("LOCAL_RANK", 0))
    elif index is None:
        index = torch.cuda.current_device() if count else 0
    if index >= count:
        raise ValueError(f"there is no GPU cuda:{index} on this machine: torch sees {count}")
    return torch.device("cuda", index)


@contextmanager
def join_processes(distributed: bool, device: torch.device) -> Iterator[Processes]:
    """The default process group, which is started from torchrun's variables if there is none."""
    if not distributed:
        yield Processes()
        return
    is_ours = not dist.is_initialized()
    if is_ours:
        if "RANK" not in os.environ:
            raise ValueError("distributed training must be launched by torchrun")
        if device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    group = dist.new_group(backend="gloo")
    try:
        yield Processes(group)
    finally:
        dist.destroy_process_group(None if is_ours else group)
