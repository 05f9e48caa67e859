"""Every method on the models of `graphs/` and on PipeDream's profiles, with equal time.

    python -m benchmarks.table FOLDER DATA [--seconds 10] [--seeds 3] [--only metis,exact] [--cases nmt4]

Prints simulated step times in ms. A peer other than `anneal` gets only one seed if that is over 3% behind
`auto`, or if `auto` is within 1% of the bound. A CPU misleads some peers, so those others also run on the
GPUs alone, and the table has their better result. `--cases`, which may be repeated, keeps the cases whose
names hold its text.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks.datasets import pipedream
from benchmarks.workbench import (
    HARD_MACHINES,
    Case,
    Workbench,
    arguments,
    mean_ms,
    print_table,
    shown,
    with_range,
    workbench,
)
from graphs.suite import SUITE
from placer import Machine

PEERS = ["anneal", "exact", "metis", "heft", "etf", "sct", "hdp", "seq2seq"]
OUT_OF_REACH, SETTLED = 1.03, 1.01


def cases(bench: Workbench, data: Path) -> Iterator[Case]:
    yield from (bench.model(name) for name in SUITE if name != "nmt8-unrolled")
    yield from (bench.model(name, "ideal") for name in ("nmt2", "nmt4", "nmt8"))
    yield from (bench.model(name, "eager") for name in ("inception", "rnnlm", "nmt2", "nmt4"))
    yield from (bench.model("nmt4", machine=machine) for machine in HARD_MACHINES)
    yield from (Case(f"PipeDream's {it.name}", it.graph, it.machine, "ideal") for it in pipedream(data))


def better_case(bench: Workbench, case: Case, peer: str) -> Case:
    """The case itself, or the same without its CPU if the peer's first seed does better there."""
    gpus = [device.kind for device in case.machine.devices if not device.is_cpu]
    if peer == "anneal" or len(gpus) == len(case.machine.devices):
        return case
    gpus_alone = replace(case, machine=Machine.load(" + ".join(gpus)))
    return min(case, gpus_alone, key=lambda it: mean_ms(bench.runs(it, peer, [0])) or float("inf"))


def row(bench: Workbench, case: Case) -> list[str]:
    ours = bench.runs(case, "auto")
    ours_ms, bound_ms = mean_ms(ours), max(run["lower_bound_ms"] or 0 for run in ours)
    assert ours_ms is not None
    if ours_ms <= bound_ms * (1 + 1e-6):
        return [case.name, shown(ours_ms), shown(bound_ms), "proved", *[""] * (len(PEERS) + 1)]
    cells = []
    for peer in PEERS:
        its_case = better_case(bench, case, peer)
        runs = bench.runs(its_case, peer, [0])
        first_ms = mean_ms(runs) or float("inf")
        if peer == "anneal" or (first_ms <= OUT_OF_REACH * ours_ms and ours_ms > SETTLED * bound_ms):
            runs = bench.runs(its_case, peer)
        if its_case is case:
            bound_ms = max(bound_ms, *(run["lower_bound_ms"] or 0 for run in runs))
        cells.append(shown(mean_ms(runs)))
    by_hand = shown(bench.by_hand_ms(case)) if case.layout else ""
    return [case.name, with_range(ours), shown(bound_ms), f"{ours_ms / bound_ms - 1:.1%}", by_hand, *cells]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("data", type=Path, help="The folder that holds `pipedream`.")
    parser.add_argument("--only", help="Make the first runs of these peers alone, to be resumed from.")
    parser.add_argument("--cases", action="append", help="Keep the cases whose names hold this text.")
    options = parser.parse_args()
    bench = workbench(options)
    chosen = [
        it for it in cases(bench, options.data) if any(text in it.name for text in options.cases or [""])
    ]
    if options.only:
        for case in chosen:
            for peer in options.only.split(","):
                print(case.name, peer, shown(mean_ms(bench.runs(case, peer, [0]))), flush=True)
        return
    header = ["Case", "`auto`", "Bound", "Gap", "By hand", *(f"`{peer}`" for peer in PEERS)]
    print_table(header, (row(bench, case) for case in chosen))


if __name__ == "__main__":
    main()
