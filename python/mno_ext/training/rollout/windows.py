"""Stretches of the records, on which a step is trained and validated."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mno_ext.data.batches import send
from mno_ext.models.rollout import Rollout
from mno_ext.models.rollout.stepper import Stepper, differences, pushed

# The first steps of a record differ from the others, so they get at least this share of a batch.
YOUNG_SHARE = 0.1
FEW_STARTS, STILL_SHARE = 8, 0.03
# A large state is rare, and is where rollouts go wrong. It is drawn up to this many times as often.
MOST_FAVOURED = 30.0
DRAWN_BATCHES, DRAWN_VALUES = 64, 1 << 18


class Coded(NamedTuple):
    """S records in the units of a step. With a lead, `stride` copies of state 0 come first."""

    fixed: Tensor  # (S, columns)
    signals: Tensor  # (S, N, columns)
    states: Tensor  # (S, T, D), zero where not `known`
    known: Tensor  # (S, T) booleans, on the CPU
    stride: int  # the frames in one step


class Window(NamedTuple):
    """B stretches of K steps."""

    known: Tensor  # (B, K, columns), as `Stepper.known`
    gates: Tensor  # (B, K, F)
    table: list[Tensor]  # the state's differences at the start
    targets: Tensor  # (B, K, D)
    counted: Tensor  # (B, K): 1 or 0

    def rolled(self, stepper: Stepper) -> Tensor:
        """(B, K, D): the errors of the states."""
        table, states = self.table, []
        for known, gate in zip(self.known.unbind(1), self.gates.unbind(1), strict=True):
            table = pushed(table, stepper.change(stepper.rows(known, table, gate)))
            states.append(table[0])
        return (torch.stack(states, 1) - self.targets) * self.counted[..., None]

    def pairs(self, stepper: Stepper) -> tuple[Tensor, Tensor]:
        """The columns (B, F) of the first steps, and what they should give."""
        change = self.targets[:, 0] - self.table[0]
        return stepper.rows(self.known[:, 0], self.table, self.gates[:, 0]), change / stepper.gain


class Windows:
    """Those that lie within the `allowed` frames (S, T). Their history may lie before."""

    def __init__(
        self,
        model: Rollout,
        coded: Coded,
        allowed: Tensor,
        seed: int = 0,
        favours_rare: bool = False,
    ) -> None:
        self.model, self.coded, self.stepper = model, coded, model.stepper()
        self.device, stride = coded.states.device, coded.stride
        targets, frames = coded.known & allowed, torch.arange(coded.known.shape[1])
        usable = torch.zeros_like(targets)
        usable[:, :-stride] = targets[:, stride:]
        for back in range(model.history):
            usable &= coded.known[:, (frames - back * stride).clamp(min=0)]
        # Only a record's own first steps lack a history.
        usable &= (frames % stride == 0) | (frames // stride >= model.young)
        self.starts = usable.flatten().nonzero()[:, 0]
        self.young = self.starts[self.starts % len(frames) < model.young * stride]
        self.young_ages = self.young % len(frames) // stride
        if model.history > 1 and int((self.young_ages == 0).sum()) < FEW_STARTS:
            self._add_starts_from_rest(usable)
        self.shares: np.ndarray | None = None  # cumulative, of the starts
        if favours_rare:
            sizes = coded.states.square().mean(2).flatten().cpu()[self.starts].double()
            sizes = sizes / sizes.mean().clamp(min=1e-30)
            self.shares = (1 + sizes**1.5).clamp(max=MOST_FAVOURED).cumsum(0).numpy()
        self.targets = nn.functional.pad(targets, (0, 1)).to(coded.states)
        self.rng, self.size, self.steps = np.random.default_rng(seed), 1, 1
        self._drawn, self._used, self._shape = list[Window](), 0, [1, 1]
        self._state = self.rng.bit_generator.state

    def _add_starts_from_rest(self, usable: Tensor) -> None:
        """A few records cannot teach the first steps. Moments at which the outputs stand still do,
        once what came before them is hidden."""
        (count, length), stride, lead = usable.shape, self.coded.stride, self.model.timing.lead
        frames = self.starts[self.starts % length >= self.model.young * stride]
        states = self.coded.states.flatten(0, 1)
        around = [states[(frames + shift).to(self.device)] for shift in (-stride, stride)]
        speeds = ((around[1] - around[0]) / self.stepper.gain).square().sum(1).cpu()
        still = frames[speeds.argsort(stable=True)[: int(STILL_SHARE * len(frames))]]
        ages = torch.arange(lead, self.model.young).expand(len(still), -1)
        later = still[:, None] + (ages - lead) * stride
        fits = (later // length == still[:, None] // length) & usable.flatten()[
            later.clamp(max=count * length - 1)
        ]
        repeats = max(
            1, int(fits.sum()) // max(1, 4 * len(self.young))
        )  # the true ones keep a share
        self.young = torch.cat([self.young.repeat(repeats), later[fits]])
        self.young_ages = torch.cat([self.young_ages.repeat(repeats), ages[fits]])

    def at(self, starts: Tensor, steps: int, ages: Tensor | None = None) -> Window:
        """For flat numbers of frames. `ages` replaces the number of each one's step."""
        length, stride = self.coded.states.shape[1], self.coded.stride
        ages = starts % length // stride if ages is None else ages
        starts, ages = send(torch.stack([starts, ages]), self.device)
        coded, stepper, timing = self.coded, self.stepper, self.model.timing
        records, frames = starts // length, (starts % length)[:, None]
        frames = frames + stride * torch.arange(
            1 - self.model.history, steps + 1, device=self.device
        )
        states = coded.states[records[:, None], frames.clamp(0, length - 1)]
        past, targets = states.split([self.model.history, steps], 1)
        ends = frames[:, self.model.history :]
        counted = self.targets[records[:, None], ends.clamp(max=length)]
        signals = stepper.windows(
            coded.signals, records, ends * (timing.samples // stride) - timing.delay
        )
        known = stepper.known(coded.fixed[records], signals)
        gates = stepper.gates(ages[:, None] + torch.arange(steps, device=self.device))
        return Window(known, gates, differences(past.flip(1)), targets, counted)

    def some(self, count: int, steps: int, rng: np.random.Generator) -> Window:
        if self.shares is None:
            chosen = self.starts[rng.integers(len(self.starts), size=count)]
        else:
            chosen = self.starts[self.shares.searchsorted(self.shares[-1] * rng.random(count))]
        ages = chosen % self.coded.known.shape[1] // self.coded.stride
        if len(self.young):
            is_young = torch.from_numpy(rng.random(count) < YOUNG_SHARE)
            which = rng.integers(len(self.young), size=count)
            chosen, ages = (
                self.young[which].where(is_young, chosen),
                self.young_ages[which].where(is_young, ages),
            )
        return self.at(chosen, steps, ages)

    def sample(self, count: int) -> Window:
        """Single steps, always the same."""
        return self.some(count, 1, np.random.default_rng(0))

    def draw(self) -> Window:
        """`size` windows of `steps` steps. Many batches are gathered at once, which is cheaper."""
        if self._used == len(self._drawn) or self._shape != [self.size, self.steps]:
            self._refill([self.size, self.steps])
        self._used += 1
        return self._drawn[self._used - 1]

    def _refill(self, shape: list[int]) -> None:
        self._state, self._used, self._shape = self.rng.bit_generator.state, 0, shape
        size, steps = shape
        batches = max(
            1, min(DRAWN_BATCHES, DRAWN_VALUES // (size * steps * len(self.stepper.scales)))
        )
        known, gates, table, *rest = self.some(batches * size, steps, self.rng)
        pieces = zip(*(each.split(size) for each in (known, gates, *rest, *table)), strict=True)
        self._drawn = [Window(a, b, table, c, d) for a, b, c, d, *table in pieces]

    def state_dict(self) -> dict[str, Any]:
        return {"generator": self._state, "used": self._used, "shape": self._shape}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rng.bit_generator.state = state["generator"]
        self._refill(state["shape"])
        self._used = state["used"]
