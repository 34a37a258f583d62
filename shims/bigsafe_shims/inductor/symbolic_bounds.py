"""Interval arithmetic for index expressions, with bounds that depend on the graph's sizes."""

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, NamedTuple

import sympy
from torch._inductor.virtualized import V
from torch.utils._sympy import functions
from torch.utils._sympy.functions import FloorDiv, Identity, Max, Min, ModularIndexing

from bigsafe.eventlog import logger

Expr = Any  # sympy has no type annotations.
ZERO = sympy.S.Zero
_MAX_CASE_SPLITS = 4  # Each one doubles the work of a proof.
_REMAINDERS = (functions.Mod, functions.PythonMod, sympy.Mod)
_SELECTIONS = (Min, Max, sympy.Min, sympy.Max, functions.Where)


class SymbolicBounds(NamedTuple):
    """A value, and each partial sum of its terms, lies in [-neg_lower, upper]."""

    neg_lower: Expr
    upper: Expr

    @property
    def magnitude(self) -> Expr:
        return compute_max(self)

    def add(self, other: "SymbolicBounds") -> "SymbolicBounds":
        return SymbolicBounds(self.neg_lower + other.neg_lower, self.upper + other.upper)

    def negate(self) -> "SymbolicBounds":
        return SymbolicBounds(self.upper, self.neg_lower)

    def multiply(self, other: "SymbolicBounds") -> "SymbolicBounds":
        opposite_signs = map(_multiply_ends, self, other.negate())
        same_signs = map(_multiply_ends, self, other)
        return SymbolicBounds(compute_max(opposite_signs), compute_max(same_signs))


UNBOUNDED = SymbolicBounds(sympy.oo, sympy.oo)
# Returns the bounds of a symbol that varies in the kernel, and None for a size.
GetSymbolBounds = Callable[[Expr], SymbolicBounds | None]


def is_bounded(quantity: Expr) -> bool:
    return not quantity.has(sympy.oo, sympy.nan)


def compute_max(quantities: Iterable[Expr]) -> Expr:
    nonzero = {sympy.sympify(quantity) for quantity in quantities} - {ZERO}
    if not all(map(is_bounded, nonzero)):
        return sympy.oo
    return Max(*nonzero) if nonzero else ZERO


def compute_union(*operands: SymbolicBounds) -> SymbolicBounds:
    return SymbolicBounds(*map(compute_max, zip(*operands, strict=True)))


def _multiply_ends(a: Expr, b: Expr) -> Expr:
    return ZERO if ZERO in (a, b) else a * b


def expand_size(size: Expr) -> Expr:
    """Replace the symbols of sizes that Inductor precomputes on the host by their definitions."""
    return V.graph.sizevars.remove_precomputed_replacements(sympy.sympify(size))


def bound_index(length: Expr) -> SymbolicBounds:
    return SymbolicBounds(ZERO, expand_size(length) - 1)


def compute_bounds(expr: Expr, get_symbol_bounds: GetSymbolBounds) -> SymbolicBounds:
    try:
        return _bound_expr(sympy.sympify(expr), get_symbol_bounds)
    except Exception:  # Without a bound the expression is widened, which is always correct.
        logger.exception("bigsafe: bounding %s failed", expr)
        return UNBOUNDED


def _bound_expr(expr: Expr, get_symbol_bounds: GetSymbolBounds) -> SymbolicBounds:
    if isinstance(expr, Identity):
        return _bound_expr(expr.args[0], get_symbol_bounds)
    if not isinstance(expr, sympy.Expr):  # a condition
        return SymbolicBounds(ZERO, sympy.S.One)
    if not any(map(get_symbol_bounds, expr.free_symbols)):
        return _bound_size(expand_size(expr))
    if expr.is_Symbol:
        return get_symbol_bounds(expr) or UNBOUNDED
    args = [_bound_expr(arg, get_symbol_bounds) for arg in expr.args]
    if expr.is_Add or expr.is_Mul:
        return reduce(SymbolicBounds.add if expr.is_Add else SymbolicBounds.multiply, args)
    if expr.is_Pow and expr.exp.is_Integer and expr.exp > 0:
        return reduce(SymbolicBounds.multiply, args[:1] * int(expr.exp))
    if isinstance(expr, FloorDiv):
        return _bound_quotient(args[0], args[1], divisor_expr=expr.args[1])
    if isinstance(expr, (ModularIndexing, *_REMAINDERS)):
        return _bound_magnitude(args[-1].magnitude - 1, args[0], args[-1])
    if isinstance(expr, sympy.Abs):
        return SymbolicBounds(ZERO, args[0].magnitude)
    if isinstance(expr, Min | sympy.Min) and all(arg.upper.is_Integer for arg in args):
        return SymbolicBounds(compute_union(*args).neg_lower, min(arg.upper for arg in args))
    return compute_union(*args) if isinstance(expr, _SELECTIONS) else UNBOUNDED


def _bound_size(size: Expr) -> SymbolicBounds:
    if size.is_Number:
        return SymbolicBounds(max(-size, ZERO), max(size, ZERO))
    if V.graph.sizevars.statically_known_geq(size, 0):
        return SymbolicBounds(ZERO, size)
    if V.graph.sizevars.statically_known_leq(size, 0):
        return SymbolicBounds(-size, ZERO)
    return SymbolicBounds(sympy.Abs(size), sympy.Abs(size))


def _bound_magnitude(magnitude: Expr, *operands: SymbolicBounds) -> SymbolicBounds:
    """Bound a result that is negative only if one of `operands` is."""
    return SymbolicBounds(ZERO if all(x.neg_lower == 0 for x in operands) else magnitude, magnitude)


def _bound_by_operands(*operands: SymbolicBounds) -> SymbolicBounds:
    return _bound_magnitude(compute_union(*operands).magnitude, *operands)


def _bound_bitwise_op(*operands: SymbolicBounds) -> SymbolicBounds:
    return _bound_magnitude(sum(x.magnitude for x in operands), *operands)


def _bound_quotient(a: SymbolicBounds, b: SymbolicBounds, divisor_expr: Expr) -> SymbolicBounds:
    if b.neg_lower != 0:
        return SymbolicBounds(a.magnitude, a.magnitude)
    # A symbolic divisor can be zero in an empty call, where a bound must still be a number.
    if divisor_expr.is_Integer and is_bounded(a.upper):
        return SymbolicBounds(a.neg_lower, FloorDiv(a.upper, divisor_expr))
    return a


def _bound_left_shift(value: SymbolicBounds, shift: SymbolicBounds) -> SymbolicBounds:
    if not shift.upper.is_Integer:
        return UNBOUNDED
    return value.multiply(SymbolicBounds(ZERO, 2 ** min(shift.upper, 63)))


# By op name, the bounds of an integer result as a function of the bounds of the operands.
OVERFLOWING_OPS: dict[str, Callable[..., SymbolicBounds]] = {
    "add": SymbolicBounds.add,
    "sub": lambda a, b: a.add(b.negate()),
    "mul": SymbolicBounds.multiply,
    "square": lambda a: a.multiply(a),
    **dict.fromkeys(("bitwise_left_shift", "lshift"), _bound_left_shift),
    "pow": lambda base, exponent: UNBOUNDED,
}
TRANSFER_FUNCTIONS: dict[str, Callable[..., SymbolicBounds]] = {
    **OVERFLOWING_OPS,
    **dict.fromkeys(("where", "minimum", "maximum", "relu", "identity"), compute_union),
    **dict.fromkeys(("floordiv", "truncdiv", "mod", "remainder", "fmod"), _bound_by_operands),
    **dict.fromkeys(("abs", "sign", "bitwise_right_shift", "rshift"), _bound_by_operands),
    **dict.fromkeys(("bitwise_and", "bitwise_or", "bitwise_xor"), _bound_bitwise_op),
    **dict.fromkeys(("and_", "or_", "xor"), _bound_bitwise_op),
    "neg": SymbolicBounds.negate,
    "bitwise_not": lambda a: SymbolicBounds(a.upper + 1, a.neg_lower),
}


def is_within_limit(quantity: Expr, limit: int, known_safe: Iterable[Expr] = ()) -> bool:
    """Return whether `quantity` is provably at most `limit`, or at most one of `known_safe`."""
    try:
        return is_bounded(quantity) and _prove_within_limit(quantity, limit, tuple(known_safe))
    except Exception:
        logger.exception("bigsafe: comparing %s with the limit failed", quantity)
        return False


def _prove_within_limit(quantity: Expr, limit: int, known_safe: tuple[Expr, ...]) -> bool:
    if quantity.is_Number and quantity <= limit:
        return True
    maxima = quantity.atoms(Max)
    if 0 < len(maxima) <= _MAX_CASE_SPLITS:
        maximum = min(maxima, key=str)
        cases = (quantity.xreplace({maximum: arg}) for arg in maximum.args)
        return all(_prove_within_limit(case, limit, known_safe) for case in cases)
    return any(_prove_at_most(quantity, bound) for bound in known_safe) or bool(
        V.graph.sizevars.statically_known_leq(quantity, limit)
    )


def _prove_at_most(quantity: Expr, bound: Expr) -> bool:
    """Write each size as its minimum plus a nonnegative term, and test the difference's sign."""
    sizevars = V.graph.sizevars
    ranges = sizevars.shape_env.var_to_range
    for candidate in dict.fromkeys((quantity, quantity.replace(FloorDiv, lambda a, b: a / b))):
        difference, substitutions = bound - candidate, {}
        for atom in difference.atoms(sympy.Symbol, sympy.Function):
            if atom in ranges and ranges[atom].lower.is_Integer:
                substitutions[atom] = ranges[atom].lower + sympy.Dummy(nonnegative=True)
            elif not atom.is_Symbol and sizevars.statically_known_geq(atom, 0):
                minimum = int(sizevars.statically_known_geq(atom, 1))
                substitutions[atom] = minimum + sympy.Dummy(nonnegative=True)
        if sympy.expand(difference.xreplace(substitutions)).is_nonnegative:
            return True
    return False
