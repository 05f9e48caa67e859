import numpy as np
import pytest
import torch
from torch import nn

import placer
from graphs import nmt
from placer.search.anneal.layouts import best_layout
from placer.search.anneal.like_parts import calls_by_depth
from placer.search.driver import Budget, Search
from placer.search.grouping import unit_graph
from placer.search.list_scheduling import ListScheduler
from placer.simulator.problem import make_problem
from placer.simulator.simulator import Simulator
from tests.cases import graph_of, machine_of


class Looping(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.steps, self.head = steps, nn.Linear(8, 8)
        self.cells = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2))

    def forward(self, state):
        for _ in range(self.steps):
            state = self.cells[1](self.cells[0](state))
        return self.head(state)


def looping(steps):
    return make_problem(placer.from_torch(Looping(steps), torch.zeros(4, 8)), placer.Machine.load("2x t4"))


def layouts(problem, evals=100_000, lower_bound_ms=0.0):
    search = Search(Simulator(problem), Budget(evals=evals), lower_bound_ms=lower_bound_ms)
    search.score(np.zeros(problem.units, np.uint8))
    found = best_layout(search, ListScheduler(problem), unit_graph(problem))
    assert search.evals <= evals
    return found


def test_a_stride_deals_each_modules_calls_into_groups():
    problem = looping(5)
    (calls,) = calls_by_depth(problem)
    modules = np.array(problem.graph.ops.modules)
    group = calls.every(2).group[problem.op_unit]
    first, second = group[modules == "cells.0.1"], group[modules == "cells.1.1"]
    assert first.tolist() == [first[0], first[1], first[0], first[1], first[0]]
    assert len({*first, *second, *group[modules == "head"]}) == 5


def test_a_graph_without_modules_or_without_repeated_calls_has_no_layout():
    assert layouts(make_problem(graph_of({"a": 1, "b": 1}), machine_of("x", "x"))) == []
    assert layouts(looping(2)) == []
    assert len(layouts(looping(5))) == 1


def test_a_small_budget_or_a_plan_near_the_bound_skips_layouts():
    assert layouts(looping(5), evals=1000) == []
    assert layouts(looping(5), lower_bound_ms=1e9) == []


@pytest.mark.parametrize("runtime", ["eager", "scheduled"])
def test_a_layout_beats_a_layer_on_each_gpu(runtime):
    graph, machine = placer.from_torch(**nmt.build(layers=4, steps=12)), placer.Machine.load("4x t4")
    by_layer = placer.simulate(graph, machine, nmt.hand_layout(4, [it.name for it in machine.devices]))
    (plan,) = layouts(make_problem(graph, machine, runtime))
    assert plan.fits
    assert plan.timeline.step_ms < 0.85 * by_layer.step_ms
