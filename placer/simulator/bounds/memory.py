"""Bounds that hold for plans that fit: what the fast devices cannot hold must run elsewhere or be fetched."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from placer.graph.columns import Bools, Floats, Ints, Role, Stage
from placer.graph.onloads import onloaders
from placer.simulator.bounds import loads
from placer.simulator.bounds.paths import Tasks
from placer.simulator.flows import FETCHED, SENT
from placer.simulator.problem import Problem

MOST_DIVISIONS = 3
GOLDEN_STEPS = 10


class Holdings(NamedTuple):
    """The memory that each unit is sure to hold, all at the same moment of a phase."""

    held_bytes: Floats
    reader: Ints  # another unit that fetches a weight of this one's if they are apart, or else itself
    fetched_bytes: Floats  # that weight's size


def load_ms(problem: Problem, ops: Ints, unit_ms: Floats) -> float:
    """A bound on the largest load, given that some bytes must leave the fast devices."""
    holdings = holdings_of(problem, ops)
    divisions = _divisions(problem, unit_ms, holdings)
    return max(
        (_divided_load_ms(problem, unit_ms, holdings, *division) for division in divisions), default=0.0
    )


def path_ms(problem: Problem, ops: Ints, tasks: Tasks, path: Ints) -> float:
    """A bound on the path's time, given that some bytes must leave the fast devices, or split the path."""
    unit_ms = loads.by_unit(problem, ops[path], tasks.time_ms[path])
    holdings = holdings_of(problem, ops, ops[path])
    bounds = [unit_ms.min(axis=1).sum()]
    for fast, excess_bytes in _divisions(problem, unit_ms, holdings):
        ms_per_byte = problem.pinned_ms_per_byte[np.ix_(~fast, fast)].min() * fetches_block(problem)
        sides = unit_ms[:, fast].min(axis=1), unit_ms[:, ~fast].min(axis=1)
        bounds.append(_with_excess_ms(*sides, holdings, ms_per_byte, excess_bytes))
    return float(max(bounds) + _cuts_ms(tasks, path, holdings.held_bytes, problem.capacity_bytes.max()))


def fetches_block(problem: Problem) -> bool:
    """Whether every copy of a weight waits for the ops before it, and holds up both of its devices."""
    return problem.execution.rules.copies_block and not (problem.is_prefetched.any() and problem.is_cpu.any())


def holdings_of(problem: Problem, ops: Ints, path: Ints | None = None) -> Holdings:
    """On a path, only what its ops fetch right before they run counts. Otherwise a weight's view does too."""
    flows, tensors = problem.flows, problem.graph.tensors
    end_ops, end_flows = loads.ends_of(problem, ops)
    fetched, firsts = np.unique(end_flows, return_index=True)
    first_op = end_ops[firsts]
    is_fetched = flows.way[fetched] == FETCHED
    is_view = (flows.way[fetched] == SENT) & (
        tensors.role[tensors.base[flows.tensor[fetched]]] == Role.WEIGHT
    )
    counts = is_fetched | is_view if path is None else is_fetched & np.isin(first_op, path)
    chosen = np.flatnonzero(counts & (flows.home[fetched] != problem.op_unit[first_op]))
    chosen = chosen[np.argsort(-flows.size_bytes[fetched[chosen]], kind="stable")]
    homes, largest = np.unique(flows.home[fetched[chosen]], return_index=True)
    reader, fetched_bytes = np.arange(problem.units), np.zeros(problem.units)
    reader[homes] = problem.op_unit[first_op[chosen[largest]]]
    fetched_bytes[homes] = flows.size_bytes[fetched[chosen[largest]]]
    passing_bytes = max(_saved_bytes(problem, ops), _gradient_bytes(problem), key=np.sum)
    return Holdings(_resident_bytes(problem, ops) + passing_bytes, reader, fetched_bytes)


def _resident_bytes(problem: Problem, ops: Ints) -> Floats:
    """(units,): an onload's device holds its weights or their copies, so they count there and not at home."""
    graph = problem.graph
    onload = onloaders(graph)[graph.ops.phase[ops[0]]]
    size_bytes = graph.tensors.size_bytes[graph.weights.tensor] * (onload >= 0)
    arriving, leaving = (
        np.bincount(units, size_bytes, problem.units)
        for units in (problem.op_unit[onload], problem.weight_unit)
    )
    return problem.resident_bytes + arriving - leaving


def _gradient_bytes(problem: Problem) -> Floats:
    """(units,): what is held besides weights when a training step ends."""
    return problem.gradient_bytes * (len(problem.given_graph.phases) == 1)


def _saved_bytes(problem: Problem, ops: Ints) -> Floats:
    """(units,): what is held besides weights when the forward pass ends, which is before any backward op."""
    graph, flows = problem.graph, problem.flows
    end_ops, read = loads.ends_of(problem, ops)
    tensor, storage = flows.tensor[read], flows.storage[read]
    is_saved = (graph.ops.stage[end_ops] == Stage.BACKWARD) & (graph.tensors.role[tensor] == Role.ACTIVATION)
    is_saved &= (storage >= 0) & (graph.ops.stage[flows.home_op[read]] == Stage.FORWARD)
    # The reader's device holds the storage or else a copy of the view, whichever size it has there.
    storages, firsts = np.unique(storage[is_saved], return_index=True)
    least_bytes = np.minimum(flows.size_bytes, flows.cpu_bytes) if problem.is_cpu.any() else flows.size_bytes
    size_bytes = np.minimum(least_bytes[storages], least_bytes[read[is_saved][firsts]])
    return np.bincount(problem.op_unit[end_ops[is_saved][firsts]], size_bytes, problem.units).astype(
        np.float64
    )


def _divisions(problem: Problem, unit_ms: Floats, holdings: Holdings) -> Iterator[tuple[Bools, float]]:
    """Growing sets of the fastest devices, each with the bytes that it cannot hold."""
    total_ms = np.where(np.isinf(unit_ms), unit_ms.min(axis=1, keepdims=True), unit_ms).sum(axis=0)
    _, tier = np.unique(np.column_stack([total_ms, problem.capacity_bytes]), axis=0, return_inverse=True)
    for last in range(min(tier.max(), MOST_DIVISIONS)):
        fast = tier.ravel() <= last
        if (excess_bytes := holdings.held_bytes.sum() - problem.capacity_bytes[fast].sum()) > 0:
            yield fast, float(excess_bytes)


def _divided_load_ms(
    problem: Problem, unit_ms: Floats, holdings: Holdings, fast: Bools, excess_bytes: float
) -> float:
    """The best Lagrangian bound over ways to price the fast devices, the others, and the links between."""
    price = loads.prices(unit_ms)
    fast_price, slow_price = price[fast] / price[fast].sum(), price[~fast] / price[~fast].sum()
    fast_ms, slow_ms = (
        (unit_ms[:, fast] * fast_price).min(axis=1),
        (unit_ms[:, ~fast] * slow_price).min(axis=1),
    )
    links = problem.pinned_ms_per_byte[np.ix_(~fast, fast)]
    paid = np.zeros(3)  # for a fetched byte, by each of the three
    if problem.execution.is_pipelined:
        paid[0] = links.min() * (fast_price * ~problem.is_cpu[fast]).min()
    elif fetches_block(problem):
        paid[:2] = links.min() * fast_price.min(), links.min() * slow_price.min()
    elif problem.execution.rules.links_queue or problem.execution.rules.copies_block:
        paid[2] = 1 / (1 / links).sum()

    def bound_ms(away: float, on_links: float) -> float:
        shares = np.array([1 - away, away * (1 - on_links), away * on_links])
        return _with_excess_ms(
            fast_ms * shares[0], slow_ms * shares[1], holdings, shares @ paid, excess_bytes
        )

    on_links = peak(lambda share: bound_ms(1 - 1e-12, share)) if paid[2] else 0.0
    return bound_ms(peak(lambda share: bound_ms(share, on_links)), on_links)


def peak(function: Callable[[float], float], steps: int = GOLDEN_STEPS) -> float:
    """The best share that a golden-section search tries. It is never 0 or 1, since 0 × inf is NaN."""
    low, high = 1e-12, 1 - 1e-12
    inner = low + (3 - 5**0.5) / 2 * (high - low)
    values = {share: function(share) for share in (low, inner, high)}
    for _ in range(steps):
        other = low + high - inner
        values[other] = function(other)
        inner, worse = (other, inner) if values[other] > values[inner] else (inner, other)
        low, high = (worse, high) if worse < inner else (low, worse)
    return max(values, key=values.__getitem__)


def _with_excess_ms(
    fast_ms: Floats, slow_ms: Floats, holdings: Holdings, ms_per_byte: float, excess_bytes: float
) -> float:
    """The units' least time once `excess_bytes` have left the fast devices, as a fractional knapsack."""
    held_bytes, reader, fetched_bytes = holdings
    least_ms = np.minimum(fast_ms, slow_ms)
    # What a unit loses by leaving is spread over all the bytes that could leave with it at no further cost.
    freed_bytes = held_bytes + np.bincount(reader, held_bytes * (fetched_bytes > 0), len(reader))
    leaving = (slow_ms - least_ms) / np.maximum(freed_bytes, 1)
    rates = leaving + np.minimum(leaving[reader], ms_per_byte * fetched_bytes / np.maximum(held_bytes, 1))
    movable = np.flatnonzero(np.isfinite(rates) & (held_bytes > 0))
    movable = movable[np.argsort(rates[movable])]
    sizes = held_bytes[movable]
    return float(
        least_ms.sum() + np.clip(excess_bytes - (np.cumsum(sizes) - sizes), 0, sizes) @ rates[movable]
    )


def _cuts_ms(tasks: Tasks, path: Ints, held_bytes: Floats, capacity_bytes: float) -> float:
    """The cheapest transfers that cut the path into runs that each fit one device."""
    units, firsts = np.unique(tasks.unit[path], return_index=True)
    if held_bytes[units].sum() <= capacity_bytes:
        return 0.0
    ends = np.cumsum(np.bincount(firsts, held_bytes[units], len(path))).tolist()
    position = np.full(len(tasks.unit), -2)
    position[path] = np.arange(len(path))
    on_path = position[tasks.source] + 1 == position[tasks.target]
    cut_ms = np.zeros(len(path))
    np.maximum.at(cut_ms, position[tasks.source[on_path]], tasks.crossing_ms[on_path])
    starts = deque([(0.0, 0.0)])  # of runs that are still open: the cost so far, rising, and the bytes before
    for end_bytes, cost_ms in zip(ends, cut_ms.tolist(), strict=True):
        while starts and end_bytes - starts[0][1] > capacity_bytes:
            starts.popleft()
        if not starts:  # nothing fits
            return 0.0
        best_ms = starts[0][0]
        while starts and starts[-1][0] >= best_ms + cost_ms:
            starts.pop()
        starts.append((best_ms + cost_ms, end_bytes))
    return best_ms if best_ms < np.inf else 0.0
