"""A stable topological sort."""

from heapq import heappop, heappush

import numpy as np

from placer.graph.columns import Ragged


def topological_order(sources: Ragged) -> tuple[list[int], list[int]]:
    """The nodes in order, given each one's predecessors, and a cycle (listed against its edges) or [].

    The lowest ready node always goes next, so nodes that are already in order stay so.
    """
    by_source, counts = sources.inverted(len(sources)), np.diff(sources.starts)
    ready = np.flatnonzero(counts == 0).tolist()
    # Python reads these nearly as fast as lists, whose scattered integers would not fit the CPU's cache.
    starts, readers, waiting = by_source.starts.data, by_source.values.data, counts.data
    order = []
    while ready:
        order.append(node := heappop(ready))
        for reader in readers[starts[node] : starts[node + 1]]:
            waiting[reader] -= 1
            if not waiting[reader]:
                heappush(ready, reader)
    if len(order) == len(sources):
        return order, []
    # Every stuck node waits for another stuck node, so following them must close a cycle.
    seen_at: dict[int, int] = {}
    node = int(np.flatnonzero(counts)[0])
    while node not in seen_at:
        seen_at[node] = len(seen_at)
        node = next(source for source in sources[node].tolist() if waiting[source])
    return order, list(seen_at)[seen_at[node] :]
