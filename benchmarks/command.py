"""What the whole `placer place` command costs beyond its time limit: `python -m benchmarks.command`.

It writes a 2,000-node ONNX file, runs the command once so that everything is compiled, and then times it
against a process that only imports the same libraries. Needs a Unix system.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

TOWERS, BLOCKS, WIDTH, BATCH = 4, 100, 128, 16384
LIBRARIES = ("numba", "onnx", "typer")


class Usage(NamedTuple):
    seconds: float
    peak_bytes: int


def towers() -> onnx.ModelProto:
    """Towers of five-node residual blocks. Every tenth block also reads the next tower."""
    nodes, weights = [], []
    heads = ["x"] * TOWERS
    for block in range(BLOCKS):
        before = list(heads)
        for tower in range(TOWERS):
            at = f"/tower.{tower}/block.{block}"
            skip = before[(tower + 1) % TOWERS if block % 10 == 9 else tower]
            steps = [
                ("MatMul", [before[tower], f"{at}/weight"]),
                ("Add", [f"{at}/MatMul", f"{at}/bias"]),
                ("Relu", [f"{at}/Add"]),
                ("Sum", [f"{at}/Relu", skip]),
                ("Softmax", [f"{at}/Sum"]),
            ]
            nodes += [
                helper.make_node(kind, reads, [f"{at}/{kind}"], f"{at}/{kind}") for kind, reads in steps
            ]
            for name, shape in (("weight", (WIDTH, WIDTH)), ("bias", (WIDTH,))):
                weights.append(numpy_helper.from_array(np.zeros(shape, np.float32), f"{at}/{name}"))
            heads[tower] = f"{at}/Softmax"
    values = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, (BATCH, WIDTH)) for name in ("x", *heads)
    ]
    graph = helper.make_graph(nodes, "towers", values[:1], values[1:], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)


def measure(arguments: Sequence[str]) -> Usage:
    """The wall time and peak resident memory of a new Python process."""
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, arguments)
    return Usage(time.perf_counter() - started, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--time-limit", type=float, default=3.0)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--machine", default="4x t4 + cpu")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model, plan = Path(folder, "towers.onnx"), Path(folder, "plan.json")
        onnx.save(towers(), model)
        command = [
            "-m",
            "placer",
            "place",
            str(model),
            "--machine",
            options.machine,
            "-o",
            str(plan),
            "--json",
        ]
        command += ["--time-limit", str(options.time_limit)]
        measure(command)
        bare, whole = [], []
        for _ in range(options.runs):
            # The command skips the last garbage collection, so its yardstick does too.
            bare.append(measure(["-c", f"import gc, {', '.join(LIBRARIES)}; gc.freeze()"]))
            whole.append(measure(command))
        saved = json.loads(plan.read_text())

    import_s, command_s = (statistics.median(usage.seconds for usage in runs) for runs in (bare, whole))
    search = saved["search"]
    print(f"{len(saved['order']):,} ops on {options.machine}; medians of {options.runs} runs")
    print(f"importing {', '.join(LIBRARIES)}: {import_s:.2f} s")
    print(f"the last search: {search['seconds']:.2f} s, stopped by {search['stopped_by']}")
    print(f"the whole command: {command_s:.2f} s")
    print(f"beyond the imports and the time limit: {command_s - import_s - options.time_limit:.2f} s")
    print(f"peak memory: {max(usage.peak_bytes for usage in whole) / 2**20:,.0f} MiB")


if __name__ == "__main__":
    main()
