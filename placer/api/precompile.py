"""Compiles the simulator in a second process, while the first search after an install compiles its bounds.

numba compiles one function at a time in a process. The child only fills the cache on disk, and nothing waits
for it: a search reads what is there when it needs it, and compiles the rest itself.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import numpy as np
from numba.core import event

from placer.graph.builder import GraphBuilder, PendingOp
from placer.machine.machine import Machine
from placer.simulator.problem import make_problem
from placer.simulator.simulator import Simulator, usable_cores

_children: ContextVar["list[subprocess.Popen[bytes]] | None"] = ContextVar("children", default=None)


@contextmanager
def precompiling() -> Iterator[None]:
    """The child starts if the block has to compile something, and ends with the block."""
    children: list[subprocess.Popen[bytes]] = []
    token = _children.set(children)
    try:
        yield
    finally:
        _children.reset(token)
        for child in children:
            child.kill()  # the cache's files are written whole or not at all
            child.wait()


def score_a_batch() -> None:
    """The child's work. Every problem has the same types, so the smallest one serves."""
    builder = GraphBuilder("one op", source="networkx")
    builder.add_op(PendingOp("op", "op", "", reads=[], writes=[builder.add_tensor((1,), "float32", 4)]))
    simulator = Simulator(make_problem(builder.build(), Machine.load("t4")))
    simulator.score(simulator.lower(), np.zeros((1, simulator.problem.units), np.uint8))


def _can_help(dispatcher: Any) -> bool:
    """It needs a spare core, a cache that can be written, and an executable that is Python's own."""
    is_python = os.path.basename(sys.executable or "").lower().startswith("python")
    stats = getattr(dispatcher, "stats", None)  # a loop that numba lifts out of a user's function has none
    return usable_cores() > 1 and is_python and stats is not None and stats.cache_path is not None


class _Misses(event.Listener):  # type: ignore[misc]
    """numba tells of each function that is not in its cache. Like the clock's listener, this one stays."""

    def on_start(self, compilation: Any) -> None:
        children = _children.get()
        if children is None or children or not _can_help(compilation.data["dispatcher"]):
            return
        # The child has to find the modules that this process does, and no others.
        command = [sys.executable, "-P", "-m", __name__]
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        nowhere = subprocess.DEVNULL
        with suppress(OSError):
            children.append(
                subprocess.Popen(command, stdin=nowhere, stdout=nowhere, stderr=nowhere, env=variables)
            )

    def on_end(self, _: Any) -> None:
        pass


event.register("numba:compile", _Misses())

if __name__ == "__main__":
    score_a_batch()
