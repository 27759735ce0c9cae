"""Outputs that are exact on a boundary or at the initial time."""

from .model import Exact

__all__ = ["Exact"]
