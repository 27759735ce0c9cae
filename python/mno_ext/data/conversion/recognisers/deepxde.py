"""DeepXDE's triples: the branch's input, the trunk's input, and the output."""

from mno_ext.data.conversion.recognisers.contents import Contents, Reading, spec

_TRIPLES = [
    (f"X{part}{separator}0", f"X{part}{separator}1", f"y{part}")
    for part in ("_train", "", "_test")
    for separator in ("", "/")
]
_TEST_SET = {name for triple in _TRIPLES for name in triple if "_test" in name}


def aligned(contents: Contents) -> Reading | None:
    """(S, q), (J, d) and (S, J): all the functions share their points."""
    for u, x, y in _present(contents):
        shape = contents.shape(y)
        if shape[:2] == (contents.shape(u)[0], contents.shape(x)[0]) and len(shape) <= 3:
            specs = [spec("u", u, "sample", "sensor"), spec("x", x, "point", "coord")]
            specs.append(spec("y", y, *("sample", "point", "channel")[: len(shape)]))
            return Reading(specs, aside=_TEST_SET)
    return None


def unaligned(contents: Contents) -> Reading | None:
    """(R, q), (R, d) and (R, 1): a row for each function and point."""
    for u, x, y in _present(contents):
        rows = contents.shape(u)[0]
        if contents.shape(x)[0] == rows and contents.shape(y) in ((rows,), (rows, 1)):
            specs = [spec("u", u, "row", "sensor"), spec("x", x, "row", "coord")]
            return Reading([*specs, spec("y", y, "row")], aside=_TEST_SET)
    return None


def _present(contents: Contents) -> list[tuple[str, str, str]]:
    return [t for t in _TRIPLES if len(contents.shape(t[0])) == len(contents.shape(t[1])) == 2]
