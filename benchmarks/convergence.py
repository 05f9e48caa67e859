"""What stopping early costs: each case with no limit given, and with a limit of 10 s.

    python -m benchmarks.convergence FOLDER [--seeds 3] [--cases GPT]

Step times are simulated, and the searches' times are measured. Both are means over the seeds.
"""

from statistics import mean

import placer
from benchmarks.first_command import QWEN_72B
from benchmarks.large_configs import CONFIGS, LLAMA_3_70B
from benchmarks.simple_plans import CASES, Case, generation, saved_graph
from benchmarks.workbench import arguments, print_table, shown
from graphs.suite import SUITE

TOO_LARGE = (
    Case("Too large: 72B", lambda: generation(QWEN_72B), "2x rtx4090 + cpu:256GiB"),
    Case("Too large: 70B, one GPU", lambda: generation(LLAMA_3_70B), "a100-80gb-pcie + cpu:256GiB"),
    Case("Too large: 70B, four GPUs", lambda: generation(LLAMA_3_70B), "4x l40s + cpu:256GiB"),
    Case("Too large: Mixtral", lambda: generation(CONFIGS["Mixtral-8x7B"]), "rtx3090 + rtx3060 + cpu:128GiB"),
    Case("Too large: 13B", lambda: generation(CONFIGS["Llama-13B"]), "rtx3060 + cpu:64GiB"),
    Case(
        "Too large: 13B, prompts", lambda: placer.from_hf(CONFIGS["Llama-13B"], 4), "2x t4:10GiB + cpu:64GiB"
    ),
    Case("Too large: NMT", SUITE["nmt4"].graph, "4x t4:2GiB + cpu"),
)
"""No one GPU holds these. Some gain much by overlap, which the offload planner does not see."""


def cells(plans: list[placer.Plan]) -> list[str]:
    seconds = mean(search.seconds for plan in plans if (search := plan._record.search))
    return [shown(mean(plan.step_ms for plan in plans)), f"{seconds:.1f}"]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--cases", default="", help="Keep the cases whose names hold this text.")
    options = parser.parse_args()

    def row(case: Case) -> list[str]:
        graph = saved_graph(case, options.folder)
        runs = [
            [
                placer.place(graph, case.machine, runtime=case.runtime, time_limit=limit, seed=seed)
                for seed in range(options.seeds)
            ]
            for limit in (options.seconds, None)
        ]
        return [case.name, *map(" → ".join, zip(*map(cells, runs), strict=True))]

    cases = [case for case in CASES + TOO_LARGE if options.cases in case.name]
    print_table(["Case", "ms", "Search, s"], map(row, cases))


if __name__ == "__main__":
    main()
