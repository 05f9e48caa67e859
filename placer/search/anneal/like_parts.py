"""Groupings of like parts, which need not be connected: all the calls of a module, or every third one."""

import re
from typing import NamedTuple

import numpy as np

from placer.graph.columns import Ints
from placer.graph.sets import numbered
from placer.search.grouping import Grouping
from placer.simulator.problem import Problem

_LEVEL = re.compile(r"[^.]+(?:\.\d+(?![^.]))*")
"""One level of a module's path. An item of a list, such as `layers.3`, is on the list's own level."""


class Calls(NamedTuple):
    """For each unit, the module around its first op, and how often that module was called before."""

    module: Ints
    number: Ints

    def every(self, stride: int) -> Grouping:
        """Each module's calls, dealt into this many groups."""
        keys, group = np.unique(self.module * stride + self.number % stride, return_inverse=True)
        return Grouping(group, len(keys))


def calls_by_depth(problem: Problem) -> list[Calls]:
    """From the outermost submodules to the innermost. A graph without modules has none."""
    paths, path_of = numbered(problem.graph.ops.modules)
    levels, first_op = [_LEVEL.findall(path) for path in paths], np.zeros(problem.units, np.int64)
    units, first_ops = np.unique(problem.op_unit, return_index=True)
    first_op[units] = first_ops
    modules = (
        numbered([".".join(it[: depth + 1]) for it in levels])[1][path_of]
        for depth in range(max(map(len, levels)))
    )
    return [Calls(module[first_op], _earlier_runs(module)[first_op]) for module in modules]


def _earlier_runs(module: Ints) -> Ints:
    """(ops,): how many runs of its module's ops come before each op's own."""
    is_first = np.diff(module, prepend=-1) != 0
    runs = module[is_first]
    by_module, earlier = np.argsort(runs, kind="stable"), np.empty_like(runs)
    earlier[by_module] = np.arange(len(runs)) - np.searchsorted(runs[by_module], runs[by_module])
    return np.asarray(earlier[np.cumsum(is_first) - 1])
