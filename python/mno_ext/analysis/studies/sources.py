"""Where a study's training and test sets come from: a problem's sampler, or a user's data."""

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor

from mno_ext.analysis.studies.setting import Setting
from mno_ext.data import Dataset, Split, split_data
from mno_ext.problems import FAMILIES, FunctionDistribution, Problem, sample
from mno_ext.problems.sampling import MAX_SAMPLES

N_ALPHA, N_U = 64, 16  # the base setting for a problem
TEST_TASKS, TEST_INPUTS, TEST_POINTS = 128, 2, 256
MAX_TEST_SAMPLES = 1024  # of a user's data


def _digest(data: Dataset) -> str:
    digest = hashlib.sha256(repr((data, data.descriptions())).encode())
    digest.update(data.dropped.numpy().data)
    for name in data.arrays():
        for _, values in data.row_blocks(name):
            digest.update(values.contiguous().numpy().data)
    return digest.hexdigest()[:16]


class Sampled:
    """Fresh draws from a problem, so that repeats are independent."""

    overlap, tests_new_tasks = 0.0, True

    def __init__(self, problem: str | Problem) -> None:
        if isinstance(problem, str) and problem not in FAMILIES:
            raise ValueError(f"unknown family {problem!r}; choose from {', '.join(FAMILIES)}")
        self.problem = FAMILIES[problem] if isinstance(problem, str) else problem
        alpha, u = self.problem.alpha, self.problem.u
        self.n_alpha, self.n_u = 1 if alpha is None else N_ALPHA, 1 if u is None else N_U
        self.dimensions = [d.dim if isinstance(d, FunctionDistribution) else 1 for d in (alpha, u)]
        pairs = TEST_TASKS * TEST_INPUTS
        tasks = 1 if alpha is None else pairs if u is None else TEST_TASKS
        self._test_sizes = tasks, pairs // tasks
        self.tested_on = f"{pairs} fresh, noise-free pairs"
        self.identity = problem if isinstance(problem, str) else self._fingerprint()

    def _fingerprint(self) -> str:
        sizes = min(2, self.n_alpha), min(2, self.n_u)
        n_x = 4 if self.problem.grid is None else None
        probe = sample(self.problem, n_alpha=sizes[0], n_u=sizes[1], n_x=n_x)
        return f"problem {_digest(probe)}"

    def check(self, setting: Setting) -> None:
        for name in ("alpha", "u"):
            if getattr(self.problem, name) is None and getattr(setting, f"n_{name}") != 1:
                raise ValueError(f"this problem has no {name}, so n_{name} must be 1")
        if setting.n_alpha * setting.n_u > MAX_SAMPLES:
            raise ValueError(f"n_alpha x n_u is over the limit of {MAX_SAMPLES:,} samples")

    def test_set(self, base: Setting, seeds: Sequence[int]) -> Dataset:
        n_alpha, n_u = self._test_sizes
        n_x = None if base.n_x is None else TEST_POINTS
        return sample(self.problem, n_alpha=n_alpha, n_u=n_u, n_x=n_x, seed=seeds[0])

    def training_set(self, setting: Setting, seeds: Sequence[int]) -> Dataset:
        return sample(
            self.problem,
            n_alpha=setting.n_alpha,
            n_u=setting.n_u,
            n_x=setting.n_x,
            noise=setting.noise,
            seed=seeds[1],  # not the test's: under one seed, a larger set extends a smaller one
        )


class Subsets:
    """Nested random subsets of a dataset. Each repeat holds out a test set as `fit` would."""

    def __init__(self, data: Dataset, seeds: Sequence[int]) -> None:
        if data.y is None:
            raise ValueError("array y is missing; a study needs it")
        self.data, self.identity = data, f"data {_digest(data)}"
        self.dimensions = [len(shape or (1,)) for shape in (data.alpha_shape, data.u_shape)]
        split, task_ranks, input_ranks = self._ranked(seeds)
        self.n_alpha, self.n_u = int(task_ranks.max()) + 1, int(input_ranks.max()) + 1
        self.overlap = len(split.validation) / len(split.train)
        self.tested_on, self.tests_new_tasks = split.description, split.held_out != "inputs"

    def _ranked(self, seeds: Sequence[int]) -> tuple[Split, Tensor, Tensor]:
        """The split; each training sample's task rank, and its input's rank within that task."""
        split, generator = split_data(self.data, seeds[0]), torch.Generator().manual_seed(seeds[1])

        def shuffled(ids: Tensor) -> Tensor:
            distinct, index = ids[split.train].unique(return_inverse=True)
            return torch.randperm(len(distinct), generator=generator)[index]

        tasks, inputs = shuffled(self.data.task_ids()), shuffled(self.data.input_ids())
        pairs, index = (tasks * len(inputs) + inputs).unique(return_inverse=True)
        return split, tasks, index - torch.searchsorted(pairs, tasks * len(inputs))

    def check(self, setting: Setting) -> None:
        limits = {"n_alpha": self.n_alpha, "n_u": self.n_u, "n_x": self.data.points}
        for name, limit in limits.items():
            if (getattr(setting, name) or 0) > limit:
                raise ValueError(
                    f"{name}={getattr(setting, name)} is more than the data has: at most {limit} "
                    f"beside a test set of {self.tested_on}"
                )
        if setting.n_alpha < self.n_alpha and not self.tests_new_tasks:
            raise ValueError(
                f"n_alpha must stay {self.n_alpha}: the data has too few tasks to test on new ones"
            )

    def test_set(self, base: Setting, seeds: Sequence[int]) -> Dataset:
        held = split_data(self.data, seeds[0]).validation
        count = min(len(held), MAX_TEST_SAMPLES)
        return Dataset(
            **self.data.take(held[torch.arange(count) * len(held) // count])._asdict(),
            schema=self.data.schema,
        )

    def training_set(self, setting: Setting, seeds: Sequence[int]) -> Dataset:
        split, tasks, inputs = self._ranked(seeds)
        samples = split.train[(tasks < setting.n_alpha) & (inputs < setting.n_u)]
        alpha, u, x, y, mask = self.data.take(samples)
        assert y is not None
        generator = torch.Generator().manual_seed(seeds[1])
        if setting.n_x is not None and setting.n_x < self.data.points:
            order = torch.rand(y.shape[:2], generator=generator)
            points = (order if mask is None else order + mask).topk(setting.n_x).indices
            rows = torch.arange(len(y))[:, None]
            x, y = x.expand(len(y), -1, -1)[rows, points], y[rows, points]
            mask = None if mask is None else mask[rows, points]
        described = {**self.data.descriptions(), "schema": self.data.schema}
        if setting.noise:
            y = y + setting.noise * torch.randn(y.shape, generator=generator, dtype=y.dtype)
        return Dataset(alpha=alpha, u=u, x=x, y=y, mask=mask, **described)
