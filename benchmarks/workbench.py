"""What the search's benchmarks share: their cases, and a folder that keeps graphs and finished runs."""

import argparse
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

import placer

HARD_MACHINES = {
    "unequal GPUs": "2x rtx4090 + 2x rtx3060@pcie3x4",
    "slow links": "4x t4@pcie3x1",
    "tight memory": "4x t4:3GiB",
}


@dataclass(frozen=True)
class Case:
    name: str
    graph: placer.Graph
    machine: placer.Machine
    runtime: str
    layout: dict[str, str] | None = None


@dataclass(frozen=True)
class Workbench:
    folder: Path
    seconds: float
    seeds: int

    def model(self, name: str, runtime: str = "scheduled", machine: str | None = None) -> Case:
        """A model of `graphs/`, on its own number of T4s and a CPU, or on one of `HARD_MACHINES`."""
        from graphs.suite import SUITE  # it imports torch, which would count in a planted graph's memory

        model, path = SUITE[name], self.folder / f"{name}.json"
        if not path.exists():
            model.graph().save(path)
        chosen = model.machine() if machine is None else placer.Machine.load(HARD_MACHINES[machine])
        label = f"{name}, {machine or f'{model.gpus} GPUs'}, {runtime}"
        return Case(label, placer.Graph.load(path), chosen, runtime, model.layout(chosen))

    def runs(self, case: Case, method: Any, seeds: Iterable[int] | None = None) -> list[dict[str, Any]]:
        """The rows of `placer.benchmark`. Each method has a file, so that several can run at once."""
        name = method if isinstance(method, str) else method.__name__
        table = placer.benchmark(
            {case.name: case.graph},
            [case.machine],
            [method],
            seeds=list(range(self.seeds) if seeds is None else seeds),
            time_limit=self.seconds,
            runtime=case.runtime,
            results=self.folder / f"runs-{name}.json",
        )
        return list(table)

    def by_hand_ms(self, case: Case) -> float | None:
        """The hand layout in the best order that a fifth of the time finds, or None if it does not fit."""
        try:
            search: dict[str, Any] = {"runtime": case.runtime, "time_limit": self.seconds / 5}
            return placer.place(case.graph, case.machine, method="anneal", pin=case.layout, **search).step_ms
        except placer.NoFitError:
            return None


def arguments(description: str | None, seconds: float = 10) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path, help="Keeps graphs and finished runs, so that a rerun resumes.")
    parser.add_argument("--seconds", type=float, default=seconds)
    parser.add_argument("--seeds", type=int, default=3)
    return parser


def workbench(options: argparse.Namespace) -> Workbench:
    options.folder.mkdir(parents=True, exist_ok=True)
    return Workbench(options.folder, options.seconds, options.seeds)


def mean_ms(rows: list[dict[str, Any]]) -> float | None:
    """None if any run found nothing that fits."""
    if errors := [row["reason"] for row in rows if row["status"] == "error"]:
        raise SystemExit(errors[0])
    return mean(row["step_ms"] for row in rows) if all(row["status"] == "ok" for row in rows) else None


def shown(time_ms: float | None) -> str:
    return "no fit" if time_ms is None else f"{time_ms:,.{0 if time_ms >= 1000 else 1}f}"


def with_range(rows: list[dict[str, Any]]) -> str:
    if (time_ms := mean_ms(rows)) is None:
        return shown(None)
    times_ms = [row["step_ms"] for row in rows]
    spread = (max(times_ms) - min(times_ms)) / 2 / time_ms
    return shown(time_ms) + (f" ±{spread:.1%}" if spread >= 0.0005 else "")


def print_table(header: list[str], rows: Iterator[list[str]]) -> None:
    print(f"| {' | '.join(header)} |\n|---|{'--:|' * (len(header) - 1)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
