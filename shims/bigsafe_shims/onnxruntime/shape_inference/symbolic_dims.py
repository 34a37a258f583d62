"""Dimensions as formulas of the feeds, compiled to Python.

A formula is a polynomial. Each non-polynomial term (a maximum, a rounded division, an element of a
feed) is a separate symbol, defined by one line of source.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, lru_cache, partial
from itertools import zip_longest
from types import SimpleNamespace
from typing import Any, LiteralString, NamedTuple

import numpy as np
import sympy

from bigsafe.codegen import (
    Source,
    define_function,
    evaluate_source,
    format_parameter,
    format_source,
    join_source,
    validate_polynomial,
)

from . import intervals

type Dim = Any  # a Python number or a sympy polynomial
type Dims = tuple[Dim, ...]
type Symbol = sympy.Symbol
type Feeds = Mapping[str, Any]  # as `_get_feed_shape` accepts, with `item` if elements are read
type Evaluator = Callable[[Dim], Any]
_MAX_DISPLAY_DEPTH = 4  # A formula with more deeply nested definitions is too long to read.
_SHAPE_CACHE_SIZE = 1024
# Raised on evaluating a value that has no finite result, or depends on one that has none.
VALUE_ERRORS = ArithmeticError, NameError, TypeError, ValueError


def _divide_toward_zero(a: int, b: int) -> int:
    quotient = abs(a) // abs(b)
    return quotient if (a < 0) == (b < 0) else -quotient


def _broadcast_lengths(*lengths: int) -> int:
    return max((length for length in lengths if length != 1), default=1)


@np.errstate(over="ignore")
def _round_to_dtype(dtype: type[np.floating], value: float) -> float:
    return float(dtype(value))


def _get_feed_shape(feed: Any) -> tuple[int, ...]:
    """`feed` is an array, an OrtValue or a nested list. The runtime rejects ragged lists."""
    if type(feed) is not list:
        return tuple(feed.shape() if callable(feed.shape) else feed.shape)
    shape: tuple[int, ...] = ()
    while type(feed) is list:
        shape, feed = (*shape, len(feed)), feed[0]
    if type(feed) not in (int, float, bool):
        raise TypeError(f"a list feed must contain numbers, not {type(feed).__name__}")
    return shape


_FEEDS = format_parameter(0)
_SHAPE_TEMPLATE = "feed.shape if type(feed := {}[{}]) in array_types else get_shape(feed)"
# Inline comparisons take a fraction of the time of a call of `max` or `broadcast`.
_MAX_UPDATE: LiteralString = "if (n := {1}) > {0}: {0} = n"
_BROADCAST_UPDATE: LiteralString = "if {0} == 1 or 1 != {1} > {0}: {0} = {1}"
_FUNCTIONS: dict[str, Any] = {
    "array_types": {np.ndarray, SimpleNamespace},
    "get_shape": _get_feed_shape,
    "ceil": math.ceil,
    "floor": math.floor,
    "sqrt": math.sqrt,
    "fmod": math.fmod,
    "div": _divide_toward_zero,
    "pow": math.pow,
    "broadcast": _broadcast_lengths,
    "VALUE_ERRORS": VALUE_ERRORS,
    "float16": partial(_round_to_dtype, np.float16),
    "float32": partial(_round_to_dtype, np.float32),
    "float64": float,
}
_MONOTONIC_NAMES = "ceil", "floor", "sqrt", "float16", "float32", "float64"
_INTERVAL_FUNCTIONS: dict[str, object] = {
    **{name: partial(intervals.apply_monotonic, _FUNCTIONS[name]) for name in _MONOTONIC_NAMES},
    **{f.__name__: partial(intervals.apply_monotonic, f) for f in (int, round)},
    **{f.__name__: partial(intervals.compute_extremum, f) for f in (min, max)},
    "div": partial(intervals.divide_intervals, _divide_toward_zero),
    "broadcast": lambda *lengths: intervals.Interval(
        intervals.compute_extremum(min, *lengths).low,
        intervals.compute_extremum(max, *lengths).high,
    ),
    "Interval": intervals.Interval,
    "to_interval": intervals.to_interval,
    "evaluate_all_branches": intervals.evaluate_all_branches,
}


def is_formula(dim: Dim) -> bool:
    return isinstance(dim, sympy.Expr)


def simplify_dim(dim: Dim) -> Dim:
    return int(dim) if isinstance(dim, sympy.Integer) else dim


def is_nonnegative(dim: Dim) -> bool:
    return bool(dim.is_nonnegative if is_formula(dim) else dim >= 0)


@lru_cache(maxsize=4096, typed=True)
def format_dim(dim: Dim) -> Source:
    """Raise TypeError unless `dim` is a number or a polynomial."""
    return validate_polynomial(str(dim)) if is_formula(dim) else format_source("{}", dim)


def to_expression(dim: Dim) -> sympy.Expr:
    """Unlike a plain `sympify`, this never parses a string."""
    return sympy.sympify(dim, strict=True)


def has_integer_coefficients(dim: Dim) -> bool:
    return all(number.is_Integer for number in to_expression(dim).atoms(sympy.Number))


def _format_argument(argument: Dim | Source | Dims) -> Source:
    if isinstance(argument, tuple):
        items = (format_source("{}, ", format_dim(dim)) for dim in argument)
        return format_source("({})", join_source("", items))
    return argument if isinstance(argument, Source) else format_source("({})", format_dim(argument))


def _collect_symbols(dims: Iterable[Dim]) -> set[Symbol]:
    return {symbol for dim in dims if is_formula(dim) for symbol in dim.free_symbols}


def _format_reduction(update: LiteralString, name: Source, items: Iterable[Source]) -> list[Source]:
    """Assign the first of `items` to `name`, then apply the template `update` to the rest."""
    first, *others = items
    updates = (format_source(update, name, item) for item in others)
    return [format_source("{} = {}", name, first), *updates]


def _format_return_max(sizes: Iterable[Source]) -> list[Source]:
    name = format_source("max_size")
    return [*_format_reduction(_MAX_UPDATE, name, sizes), format_source("return {}", name)]


class _Definition(NamedTuple):
    source: Source
    uses: set[Symbol]


class SymbolicDims:
    def __init__(self) -> None:
        self.symbols_by_name: dict[str, Symbol] = {}
        self._feed_shapes: dict[Source, Source] = {}  # captured feed name -> unpacking targets
        self._definitions: dict[Symbol, _Definition] = {}
        self._symbols_by_source: dict[str, Symbol] = {}
        self._broadcasts: dict[Symbol, frozenset[Dim]] = {}
        self._minima: dict[Symbol, tuple[Dim, Dim]] = {}
        self._unknown: set[Symbol] = set()
        self._bounded: set[Symbol] = set()  # created by `create_unknown` with an upper bound
        self._unbounded: set[Symbol] = set()
        self._feed_elements: set[Symbol] = set()
        self._globals = dict(_FUNCTIONS)
        self._captured_names: dict[int, Source] = {}

    def _create_symbol(self, nonnegative: bool = True) -> Symbol:
        name = f"d{len(self.symbols_by_name)}"
        self.symbols_by_name[name] = sympy.Symbol(name, real=True, nonnegative=nonnegative or None)
        return self.symbols_by_name[name]

    def capture(self, value: object) -> Source:
        """Return the name by which generated source refers to `value`."""
        if id(value) not in self._captured_names:
            name = self._captured_names[id(value)] = format_source("c{}", len(self._globals))
            self._globals[str(name)] = value
        return self._captured_names[id(value)]

    def declare_feed_shape(self, name: str, pattern: tuple[int | None, ...]) -> Dims:
        """Return `pattern` with a new symbol in place of each None."""
        shape = tuple(self._create_symbol() if size is None else size for size in pattern)
        targets = (format_dim(dim) if is_formula(dim) else format_source("_") for dim in shape)
        self._feed_shapes[self.capture(name)] = join_source(", ", targets)
        return shape

    def declare_feed_element(self, name: str, index: int) -> Dim:
        source = format_source("{}[{}].item({})", _FEEDS, self.capture(name), index)
        symbol = self._add_definition(source, set(), False)
        self._feed_elements.add(symbol)
        return symbol

    def create_unknown(self, upper_bound: Dim | None = None) -> Dim:
        """Return a data-dependent dimension, which is at most `upper_bound` unless that is None."""
        symbol = self._create_symbol()
        self._unknown.add(symbol)
        if upper_bound is not None and self.has_upper_bounds([upper_bound]):
            self._bounded.add(symbol)
            source = format_source("Interval(0, to_interval({}).high)", format_dim(upper_bound))
            self._definitions[symbol] = _Definition(source, _collect_symbols([upper_bound]))
        else:
            self._unbounded.add(symbol)
        return symbol

    def are_known(self, dims: Iterable[Dim] | None) -> bool:
        return dims is not None and not (self._unknown and self._unknown & _collect_symbols(dims))

    def has_upper_bounds(self, dims: Iterable[Dim] | None) -> bool:
        return dims is not None and self._unbounded.isdisjoint(_collect_symbols(dims))

    def define(self, template: LiteralString, *arguments: Dim, nonnegative: bool = False) -> Dim:
        """Return the value of the Python expression `template`, formatted with `arguments`.

        An argument is a number, a formula, a tuple of those, or a name from `capture`.
        """
        source = format_source(template, *map(_format_argument, arguments))
        dims = (dim for a in arguments for dim in (a if isinstance(a, tuple) else (a,)))
        if uses := _collect_symbols(dims):
            symbol = self._symbols_by_source.get(source)
            return self._add_definition(source, uses, nonnegative) if symbol is None else symbol
        return evaluate_source(source, self._globals)

    def _add_definition(self, source: Source, uses: set[Symbol], nonnegative: bool) -> Dim:
        symbol = self._symbols_by_source[source] = self._create_symbol(nonnegative)
        self._definitions[symbol] = _Definition(source, uses)
        for symbols in (self._unknown, self._unbounded):
            if uses & symbols:
                symbols.add(symbol)
        return symbol

    def floor_divide(self, dividend: Dim, divisor: Dim) -> Dim:
        """Return `dividend // (divisor or 1)`, with common factors cancelled."""
        numerator, denominator = sympy.fraction(to_expression(dividend) / (divisor or 1))
        if simplify_dim(denominator) == 1 and has_integer_coefficients(numerator):
            return simplify_dim(numerator)
        return self.define("{} // ({} or 1)", dividend, divisor, nonnegative=True)

    def broadcast_dims(self, dims: Iterable[Dim]) -> Dim:
        """The runtime does not enforce equal axis names, so any symbol in `dims` may be 1."""
        distinct = set(dims) - {1}
        constants = [dim for dim in distinct if not is_formula(dim)]
        if constants or not distinct:
            return constants[0] if constants else 1
        # Nested broadcasts are flattened, so that a model's repeated layers share one.
        parts = frozenset(part for dim in distinct for part in self._broadcasts.get(dim, (dim,)))
        if len(parts) == 1:
            return next(iter(parts))
        template = "broadcast(" + ", ".join(["{}"] * len(parts)) + ")"
        result = self.define(template, *sorted(parts, key=format_dim), nonnegative=True)
        self._broadcasts[result] = parts
        return result

    def broadcast_shapes(self, *shapes: Sequence[Dim]) -> Dims:
        columns = zip_longest(*map(reversed, shapes), fillvalue=1)
        return tuple(map(self.broadcast_dims, columns))[::-1]

    def define_min(self, a: Dim, b: Dim) -> Dim:
        result = self.define("min({}, {})", a, b, nonnegative=True)
        if is_formula(result):
            self._minima[result] = a, b
        return result

    def define_max(self, a: Dim, b: Dim) -> Dim:
        return self.define("max({}, {})", *sorted((a, b), key=format_dim), nonnegative=True)

    def format_for_display(self, dim: Dim, names: dict[Symbol, str]) -> str:
        """Format `dim` with the axis `names` of the feeds. Axes with the same name are merged."""
        symbols_by_axis_name = {name: symbol for symbol, name in reversed(names.items())}

        def merge_axes(dim: Dim) -> Dim:
            symbols = _collect_symbols([dim])
            aliases = {s: symbols_by_axis_name[names[s]] for s in symbols if s in names}
            for symbol in symbols & self._broadcasts.keys():
                parts = {merge_axes(part) for part in self._broadcasts[symbol]}
                parts -= {p for p in parts if parts & {*map(merge_axes, self._minima.get(p, ()))}}
                if len(parts) == 1:
                    aliases[symbol] = parts.pop()
            return to_expression(dim).xreplace(aliases)

        def expand_symbol(match: re.Match[str], depth: int) -> str:
            symbol = merge_axes(self.symbols_by_name[match[0]])
            if not symbol.is_Symbol:
                return f"({expand_source(format_dim(symbol), depth + 1)})"
            is_defined = symbol in self._definitions and symbol not in self._bounded
            if symbol in names or not is_defined or depth > _MAX_DISPLAY_DEPTH:
                return names.get(symbol, "?")
            source = self._definitions[symbol].source
            return "?" if re.search(r"\bc\d", source) else f"({expand_source(source, depth + 1)})"

        def expand_source(source: str, depth: int) -> str:
            unparenthesized = re.sub(r"(?<!\w)\((\w+)\)", r"\1", source)
            return re.sub(r"\bd\d+\b", partial(expand_symbol, depth=depth), unparenthesized)

        return expand_source(format_dim(merge_axes(dim)).replace("**", "^"), 0)

    def compile_max_element_count(self, sizes: Iterable[Dim]) -> Callable[[Feeds], float]:
        """Return a function that computes the largest of `sizes` from the feeds.

        A data-dependent size counts as its upper bound, or as infinite if that raises.
        """
        # Of the multiples of one term, only the largest matters. A term can be negative.
        factors: dict[Dim, int] = {}
        for size in set(sizes):
            factor, term = to_expression(size).as_coeff_Mul()
            term = -term if factor < 0 else term
            factors[term] = max(factors.get(term, 0), abs(factor))
        terms = [factor * term for term, factor in factors.items()]
        required = self._collect_dependencies(terms)
        candidates = [format_dim(term) for term in (0, *terms) if self.are_known([term])]
        if required & self._unknown:
            candidates.append(self._compile_upper_bound(terms, required))
        lines = self._format_definitions(required - self._unknown) + _format_return_max(candidates)
        if required & self._feed_elements:
            return self._compile_feed_function(lines)
        # The result depends only on the shapes, and most runs repeat those of an earlier one.
        names = [f"shape_{index}" for index in range(len(self._feed_shapes))]
        unpacking = self._format_unpacking(map(format_parameter, range(len(names))))
        compute_max = define_function(names, unpacking + lines, self._globals)
        compute_cached = lru_cache(_SHAPE_CACHE_SIZE)(compute_max)
        shapes = join_source(", ", self._format_shape_reads())
        call = format_source("return {}({})", self.capture(compute_cached), shapes)
        return define_function(["feeds"], [call], self._globals)

    def _compile_upper_bound(self, sizes: Sequence[Dim], required: set[Symbol]) -> Source:
        """Return the source of a call that computes the largest upper bound among `sizes`."""
        known = sorted(map(format_dim, required - self._unknown))
        parameters = join_source(", ", map(format_parameter, range(len(known))))
        lines = [format_source("[{}] = [{}]", join_source(", ", known), parameters)]
        for symbol, (source, _) in self._definitions.items():
            if symbol in required and symbol in self._unknown:
                template = "{} = evaluate_all_branches(lambda: {})"
                lines.append(format_source(template, format_dim(symbol), source))
        unknown_sizes = (format_dim(size) for size in sizes if not self.are_known([size]))
        highs = (format_source("to_interval({}).high", size) for size in unknown_sizes)
        lines += _format_return_max(highs)
        names = [f"known_{index}" for index in range(len(known))]
        compute_bound = define_function(names, lines, self._globals | _INTERVAL_FUNCTIONS)

        def compute_bound_or_infinity(*values: float) -> object:
            try:
                return compute_bound(*values)
            except (ArithmeticError, LookupError, TypeError, ValueError):
                return math.inf

        function = self.capture(compute_bound_or_infinity)
        return format_source("{}({})", function, join_source(", ", known))

    def compile_evaluator(
        self, dims: Iterable[Dim], elements: Iterable[Dim] = ()
    ) -> Callable[[Feeds], Evaluator]:
        """Return a function that maps the feeds to an evaluator of `dims` and `elements`.

        A member of `elements` that has no value, such as a division by zero, raises one of
        VALUE_ERRORS only when it is evaluated.
        """
        required = self._collect_dependencies(dims)
        lines = self._format_definitions(required)
        for line in self._format_definitions(self._collect_dependencies(elements) - required):
            lines.append(format_source("try:\n    {}\nexcept VALUE_ERRORS: pass", line))
        compute_locals = self._compile_feed_function([*lines, format_source("return locals()")])

        def create_evaluator(feeds: Feeds) -> Evaluator:
            # Plans are cached, and must not keep the user's tensors alive.
            values = {k: v for k, v in compute_locals(feeds).items() if k in self.symbols_by_name}
            return cache(lambda dim: evaluate_source(format_dim(dim), self._globals, values))

        return create_evaluator

    def _collect_dependencies(self, dims: Iterable[Dim]) -> set[Symbol]:
        required = _collect_symbols(dims)
        for symbol, (_, uses) in reversed(self._definitions.items()):
            if symbol in required:
                required |= uses
        return required

    def _format_definitions(self, symbols: set[Symbol]) -> list[Source]:
        lines: list[Source] = []
        for symbol, (source, _) in self._definitions.items():
            if symbol in symbols:
                parts = sorted(map(format_dim, self._broadcasts.get(symbol, ())))
                lines += _format_reduction(_BROADCAST_UPDATE, format_dim(symbol), parts or [source])
        return lines

    def _format_shape_reads(self) -> list[Source]:
        return [format_source(_SHAPE_TEMPLATE, _FEEDS, name) for name in self._feed_shapes]

    def _compile_feed_function(self, lines: list[Source]) -> Callable[[Feeds], Any]:
        unpacking = self._format_unpacking(self._format_shape_reads())
        return define_function(["feeds"], unpacking + lines, self._globals)

    def _format_unpacking(self, shapes: Iterable[Source]) -> list[Source]:
        pairs = zip(self._feed_shapes.values(), shapes, strict=True)
        return [format_source("[{}] = {}", dims, shape) for dims, shape in pairs]
