"""The one way in which bigsafe generates Python source.

Source consists of templates that are written in bigsafe, and of numbers. Any other value, such as
a name from a model or from a schema, reaches generated code as an object in its namespace.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from numbers import Integral, Real
from types import CodeType, FunctionType
from typing import Any, LiteralString


class Source(str):
    """Text that `format_source` or `join_source` has built."""

    __slots__ = ()


type Field = Source | float | None


def _format_field(field: object) -> str:
    if isinstance(field, Source | bool | None):
        return str(field)
    if isinstance(field, Integral):
        return str(int(field))
    if isinstance(field, Real):
        return repr(float(field)).replace("inf", "1e999").replace("nan", "(1e999 * 0)")
    raise TypeError(f"generated source takes numbers only, not {field!r}")


def format_source(template: LiteralString, /, *fields: Field, **named_fields: Field) -> Source:
    """Fill `template` as `str.format` does. Raise TypeError for a field that is not a number."""
    named = {name: _format_field(field) for name, field in named_fields.items()}
    return Source(template.format(*map(_format_field, fields), **named))


def join_source(separator: LiteralString, fields: Iterable[Field]) -> Source:
    return Source(separator.join(map(_format_field, fields)))


def validate_polynomial(text: str) -> Source:
    """Accept a printed polynomial of numbers and of the symbols d0, d1 and so on."""
    if not re.fullmatch(r"(?:d\d|\de[+-]\d|[\d+\-*/() ]|(?<=\d)\.(?=\d))+", text, re.ASCII):
        raise TypeError(f"generated source takes polynomials only, not {text!r}")
    return Source(text)


def format_parameter(index: int) -> Source:
    """Return the identifier by which a generated function refers to its parameter `index`."""
    return format_source("p{}", index)


def define_function(
    parameter_names: Sequence[str], lines: Iterable[Source], namespace: dict[str, Any]
) -> FunctionType:
    """Compile a function whose `lines` refer to its parameters by `format_parameter`.

    Callers pass keywords by `parameter_names`, which are set on the compiled code as data.
    """
    parameters = join_source(", ", map(format_parameter, range(len(parameter_names))))
    body = join_source("\n", lines).replace("\n", "\n    ")
    scope: dict[str, FunctionType] = {}
    exec(f"def generated({parameters}):\n    {body}", namespace, scope)
    function = scope["generated"]
    local_names = function.__code__.co_varnames[len(parameter_names) :]
    function.__code__ = function.__code__.replace(co_varnames=(*parameter_names, *local_names))
    return function


def evaluate_source(
    expression: Field, namespace: dict[str, Any], values: Mapping[str, Any] | None = None
) -> Any:
    return eval(_compile_expression(_format_field(expression)), namespace, values)


@lru_cache(maxsize=4096)
def _compile_expression(expression: str) -> CodeType:
    return compile(expression, "<bigsafe generated>", "eval")
