"""Forward analysis: the range of every value in a kernel, for one launch."""

from collections.abc import Collection
from functools import reduce

from bigsafe.range_analysis.intervals import ARITHMETIC, compute_hull, get_magnitude
from bigsafe.range_analysis.ir import Graph, Node, get_addends
from bigsafe.range_analysis.launch import Buffer, Launch
from bigsafe.range_analysis.transfer import INFINITY, UNKNOWN, Range, apply_op, join_ranges

_WIDENING_DELAY = 4  # Fixed-point iterations before loop-carried ranges are widened.
_MAX_ITERATIONS = 8
_MIN_HASH_MULTIPLIER = 2**20  # Odd factors this large are rare as strides and common in hashes.


class Ranges(dict[Node, Range]):
    """`offsets` are nodes known to be part of an address. They are never classified as hashes."""

    def __init__(self, graph: Graph, launch: Launch, offsets: Collection[Node] = ()) -> None:
        self.graph, self.launch, self._offsets = graph, launch, offsets
        self._max_plausible_index = 4 * max(launch.max_index, launch.limit)
        self._widened: set[Node] = set()
        has_loops = any(node.op == "carried" for node in graph.nodes)
        for iteration in range(_MAX_ITERATIONS):
            previous = dict(self)
            for node in graph.nodes:
                self[node] = self._evaluate_node(node, iteration)
            if not has_loops or self == previous:
                break

    def get_limit(self, read: Node | None = None) -> int:
        return 2 * self.launch.limit + 1 if read and read.op == "unsigned" else self.launch.limit

    def get_static_overflow(self, node: Node, read: Node | None = None) -> int:
        """Return `node`'s maximum from the grid and arguments alone if it overflows, or else 0."""
        value = self[node]
        maximum = value.max_static_term if value.is_loaded else value.signed_magnitude
        return maximum if value.is_int32_result and maximum > self.get_limit(read) else 0

    def may_overflow(self, node: Node, read: Node | None = None) -> bool:
        value = self[node]
        exceeds_limit = value.is_int32_result and value.signed_magnitude > self.get_limit(read)
        return exceeds_limit or (value.is_unbounded and value.has_unbounded_growth)

    def exceeds_any_index(self, value: Range) -> bool:
        return get_magnitude(value.bounds) > self._max_plausible_index

    def _evaluate_node(self, node: Node, iteration: int) -> Range:
        op = node.op
        value = self.launch.inputs[node.value] if op == "input" else node.constant
        if op == "static" or isinstance(value, Buffer):
            return Range((0, 0), is_unbounded=True)  # Addresses are relative to their base.
        if value is not None:
            return Range((value, value) if isinstance(value, int) else (value[0], value[-1]))
        if op in ("input", "data"):
            return Range((0, 1), is_loaded=True) if op == "data" and node.bits == 1 else UNKNOWN
        if op == "carried":
            if node.inputs[1] not in self:
                return self[node.inputs[0]]
            if node.update_path:
                return self._evaluate_induction_variable(node)
            return self._iterate_loop_variable(node, iteration)
        inputs = [self[source] for source in (node.sources if op == "select" else node.inputs)]
        if op in ("phi", "select"):
            return join_ranges(inputs)
        if op in ("less", "equal") and any(map(self._omits_negatives, node.inputs)):
            return Range((0, 1), is_loaded=join_ranges(inputs).is_loaded)
        result = apply_op(node, inputs)
        return result._replace(is_hash=True) if self._is_hash(node, result, inputs) else result

    def _omits_negatives(self, node: Node) -> bool:
        return node.op == "unsigned" and self[node.inputs[0]].bounds[0] < 0 == self[node].bounds[0]

    def _is_hash(self, node: Node, result: Range, inputs: list[Range]) -> bool:
        if node.op not in ("mul", "xor") or node in self._offsets:
            return False
        constants = [value.constant for value in inputs if value.constant is not None]
        if node.op == "mul":
            factors = (k for k in constants if k % 2 and abs(k) >= _MIN_HASH_MULTIPLIER)
            # A factor that divides an operand's size is a stride.
            is_mixing = any(all(b.span % k for b in self.launch.buffers if b.span) for k in factors)
        else:
            is_mixing = not (constants and result.is_loaded)
        return is_mixing and (result.is_loaded or self.exceeds_any_index(result))

    def _iterate_loop_variable(self, node: Node, iteration: int) -> Range:
        initial, next_value = self[node.inputs[0]], node.inputs[1]
        result = join_ranges([initial, self[next_value]])
        lo, hi = result.bounds
        while next_value.op == "at_least":
            next_value = next_value.inputs[0]
        if next_value.op == "at_most" and not self[next_value.inputs[1]].is_unbounded:
            hi = max(hi, self[next_value.inputs[1]].bounds[1] + next_value.value)
        bounds = min(lo, 0), hi
        if node in self._widened or (iteration >= _WIDENING_DELAY and bounds != self[node].bounds):
            self._widened.add(node)
            term = initial.max_static_term
            return result._replace(bounds=initial.bounds, is_unbounded=True, max_static_term=term)
        return result._replace(bounds=bounds)

    def _evaluate_induction_variable(self, node: Node) -> Range:
        initial, add = self[node.inputs[0]], ARITHMETIC["add"]
        addends = [self[addend] for addend in get_addends(node.update_path)]
        step = reduce(add, (addend.bounds for addend in addends), (0, 0))
        trip_count = self[node.inputs[2]] if len(node.inputs) == 3 else UNKNOWN
        trips = (0, 2 * INFINITY) if trip_count.is_unbounded else trip_count.bounds
        total = add(initial.bounds, ARITHMETIC["mul"](step, trips))
        updated = Range(total, has_unbounded_growth=initial.has_unbounded_growth)
        for update, other in node.update_path:  # The loop's exit test may give a tighter bound.
            updated = apply_op(update, [updated, self[other]])
        lo, hi = compute_hull(initial.bounds, updated.bounds)
        bounds = max(lo, total[0]), min(hi, total[1])
        result = join_ranges([initial, *addends])._replace(bounds=bounds)
        if get_magnitude(bounds) >= INFINITY:
            sample = compute_hull(initial.bounds, add(initial.bounds, step))
            result = result._replace(bounds=sample, is_unbounded=True)
        if node.bits != 32:
            return result
        has_growth = initial.has_unbounded_growth or updated.has_unbounded_growth
        return result._replace(is_int32_result=True, has_unbounded_growth=has_growth)
