"""Formulas in the names of a schema. They are parsed and interpreted, and never run as code."""

import ast
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...schema import Quantity, Schema, split_unit

LONGEST = 1000  # characters
_UNARY = ("sin", "cos", "tan", "exp", "log", "sqrt", "abs", "tanh")
_BINARY = {"min": "minimum", "max": "maximum"}
_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow"}


class Columns(NamedTuple):
    """What a name stands for. Several columns of an input are a function of x."""

    text: str
    role: str  # or "raw", for the output before a transform
    start: int
    stop: int
    quantity: Quantity | None = None


class Call(NamedTuple):
    function: str  # of torch
    arguments: tuple[Any, ...]


Formula = float | Columns | Call


def parse(text: str) -> ast.expr:
    try:
        if len(text) <= LONGEST:
            return ast.parse(text.strip().replace("^", "**"), mode="eval").body
    except (SyntaxError, RecursionError):
        raise ValueError(f"{text.strip()!r} is not a formula") from None
    raise ValueError(f"a formula may have {LONGEST} characters at most")


def find_columns(node: ast.expr, schema: Schema, roles: Sequence[str]) -> Columns:
    """A quantity by its name, or an array by its role; either may be indexed or sliced."""
    base, text = node.value if isinstance(node, ast.Subscript) else node, ast.unparse(node)
    name = base.id if isinstance(base, ast.Name) else ""
    spans = [(role, *each) for role in roles for each in schema.spans(role)]
    found = [
        Columns(text, role, span.start, span.stop, quantity)
        for role, quantity, span in spans
        if quantity.name and split_unit(quantity.name)[0] == name
        if quantity.size > 1 or base is node
    ]
    if len(found) > 1:
        raise ValueError(f"{name} is both in {found[0].role} and in {found[1].role}")
    if not found and name in list(roles) and (quantities := schema[name]):
        only = quantities[0] if len(quantities) == 1 else None
        found = [Columns(text, name, 0, schema.size(name), only)]
    if not found:
        names = dict.fromkeys(split_unit(quantity.name or role)[0] for role, quantity, _ in spans)
        raise ValueError(f"{text} is none of {', '.join(names)}")
    whole = found[0]
    if not isinstance(node, ast.Subscript):
        return whole
    ends = (node.slice.lower, node.slice.upper) if isinstance(node.slice, ast.Slice) else None
    columns = range(whole.start, whole.stop)
    try:
        if ends is None:
            columns = range(column := columns[ast.literal_eval(node.slice)], column + 1)
        else:
            start, stop = (None if end is None else ast.literal_eval(end) for end in ends)
            columns = columns[start:stop]
    except (ValueError, TypeError, IndexError):
        columns = range(0)
    if not columns or getattr(node.slice, "step", None):
        raise ValueError(f"{text} is not among the {whole.stop - whole.start} columns of {name}")
    return Columns(text, whole.role, columns.start, columns.stop)


def read(node: ast.expr, schema: Schema, roles: Sequence[str], has_raw: bool = False) -> Formula:
    """Parts without a name become numbers."""

    def call(function: str, *nodes: ast.expr) -> Formula:
        arguments = tuple(read(each, schema, roles, has_raw) for each in nodes)
        if not all(isinstance(each, float) for each in arguments):
            return Call(function, arguments)
        numbers = torch.tensor(arguments, dtype=torch.float64)
        return float(getattr(torch, function)(*numbers))

    match node:
        case ast.Constant(value=int() | float() as number):
            return float(number)
        case ast.Name(id="pi" | "raw" as name) if (name == "pi" or has_raw) and any(
            split_unit(each.name or "")[0] == name for role in roles for each in schema[role]
        ):
            raise ValueError(f"a quantity is called {name} too; give it another name")
        case ast.Name(id="pi"):
            return math.pi
        case ast.Name(id="raw") if has_raw:
            return Columns("raw", "raw", 0, 1)
        case ast.Name() | ast.Subscript():
            columns = find_columns(node, schema, roles)
            if columns.role == "x" and columns.stop > columns.start + 1:
                raise ValueError("x has several coordinates; name one, like x[0]")
            return columns
        case ast.UnaryOp(op=ast.USub() | ast.UAdd()):
            return call("neg" if isinstance(node.op, ast.USub) else "positive", node.operand)
        case ast.BinOp() if type(node.op) in _OPERATORS:
            return call(_OPERATORS[type(node.op)], node.left, node.right)
        case ast.Call(func=ast.Name(id=name), args=[first], keywords=[]) if name in _UNARY:
            return call(name, first)
        case ast.Call(func=ast.Name(id=name), args=[first, second], keywords=[]) if name in _BINARY:
            return call(_BINARY[name], first, second)
    raise ValueError(
        f"{ast.unparse(node)} is not allowed; a formula has numbers, names, pi, + - * / **, and "
        f"the functions {', '.join([*_UNARY, *_BINARY])}"
    )


def names_in(formula: Formula) -> Iterator[Columns]:
    if isinstance(formula, Columns):
        yield formula
    for argument in formula.arguments if isinstance(formula, Call) else ():
        yield from names_in(argument)


def for_channel(formula: Formula, channel: int, count: int) -> Formula:
    """An input that has one number for each of `count` channels stands for this channel's."""
    if isinstance(formula, Call):
        arguments = (for_channel(each, channel, count) for each in formula.arguments)
        return Call(formula.function, tuple(arguments))
    if not isinstance(formula, Columns) or formula.stop - formula.start != count or count == 1:
        return formula
    if formula.quantity is not None and formula.quantity.is_field:
        return formula
    return formula._replace(start=formula.start + channel, stop=formula.start + channel + 1)


def evaluate(formula: Formula, look_up: Callable[[Columns], Tensor], like: Tensor) -> Tensor:
    if isinstance(formula, Columns):
        return look_up(formula)
    if not isinstance(formula, Call):
        return like.new_full((), formula)
    first, *rest = formula.arguments
    if formula.function != "pow" or not isinstance(rest[0], float):  # whose base may be negative
        rest = [evaluate(each, look_up, like) for each in rest]
    return getattr(torch, formula.function)(evaluate(first, look_up, like), *rest)
