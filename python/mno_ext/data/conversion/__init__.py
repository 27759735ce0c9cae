"""From what a solver wrote to the rows layout: list a file, propose a reading, and convert."""

from mno_ext.data.conversion.converter import Conversion, convert
from mno_ext.data.conversion.proposal import Inspection, inspect
from mno_ext.data.conversion.specs import Axis, Grid, Request, parse_axis
from mno_ext.data.formats.arrays import ReadOptions

__all__ = [
    "Axis",
    "Conversion",
    "Grid",
    "Inspection",
    "ReadOptions",
    "Request",
    "convert",
    "inspect",
    "parse_axis",
]
