import gc
import tracemalloc

import numpy as np

import placer
from graphs.planted import planted
from placer.search import orders
from placer.search.driver import Budget, Search
from placer.simulator.problem import make_problem
from placer.simulator.simulator import Simulator


def test_kept_candidates_of_a_large_graph_hold_no_lowered_order_and_still_give_their_schedules(monkeypatch):
    monkeypatch.setattr(orders, "KEPT_BYTES", 0)
    case = planted(2000)
    problem = make_problem(placer.from_networkx(case.digraph), case.machine)
    simulator, placements = Simulator(problem), np.random.default_rng(0).integers(0, 8, (20, 2000), np.uint8)
    search, program = Search(simulator, Budget()), simulator.lower()
    expected = simulator.timeline(program, placements[0])
    tracemalloc.start()
    try:
        kept = [search.exact(it, search.prepare(np.arange(2000))) for it in placements]
        gc.collect()
        held_bytes = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held_bytes < 3 * (program.steps.nbytes + program.changes.nbytes)
    np.testing.assert_equal(kept[0].timeline.start_ms, expected.start_ms)
    np.testing.assert_equal(tuple(kept[0].timeline.transfers), tuple(expected.transfers))
