"""Text that a spreadsheet will show as it is."""

import re

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[-+]?\d+\.?\d*(?:[eE][-+]?\d+)?")


def as_text(cell: str) -> str:
    """With an apostrophe in front, if a spreadsheet would run it as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell


def from_text(cell: str) -> str:
    """The inverse of `as_text`, so that a table that was written here reads back the same."""
    return cell[1:] if cell[:1] == "'" and as_text(cell[1:]) == cell else cell
