"""A model that learns one step in time, and repeats it."""

from .dense import Dense
from .model import Rollout

__all__ = ["Dense", "Rollout"]
