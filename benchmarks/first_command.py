"""How long a user waits for whole commands, as multiples of importing torch.

    python -m benchmarks.first_command [--runs 3] [--cases 72B]

A first run has an empty cache of compiled code, as after an install. ResNet-50 needs no search, the 72B model
needs the offload planner, and the towers need the networks and annealing. Needs a Unix system.
"""

import argparse
import json
import os
import statistics
import tempfile
from pathlib import Path

import onnx

from benchmarks.command import measure, towers
from benchmarks.large_configs import decoder
from benchmarks.workbench import print_table

RESNET_50 = Path(onnx.__file__).parent / "backend/test/data/light/light_resnet50.onnx"
QWEN_72B = decoder("qwen2", 80, 8192, 64, 8, intermediate_size=29_568, vocab_size=152_064)
"""From Yang et al. (2024), "Qwen2 Technical Report"."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--cases", default="", help="Keep the cases whose names hold this text.")
    options = parser.parse_args()

    def median_s(arguments: list[str]) -> float:
        return statistics.median(measure(arguments).seconds for _ in range(options.runs))

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(QWEN_72B))
        onnx.save(towers(), Path(folder, "towers.onnx"))
        place = ["-m", "placer", "place", "--machine"]
        commands = {
            "ResNet-50": [*place, "2x rtx4090 + cpu", str(RESNET_50)],
            "72B": [*place, "2x rtx4090 + cpu:256GiB", f"hf:{folder}", "--new-tokens", "128"],
            "Four towers": [*place, "4x t4 + cpu", f"{folder}/towers.onnx"],
        }
        torch_s = median_s(["-c", "import torch"])
        seconds = {}
        for name, command in commands.items():
            if options.cases in name:
                os.environ["NUMBA_CACHE_DIR"] = f"{folder}/{name}"
                seconds[f"{name}, the first run"] = measure(command).seconds
                seconds[f"{name}, later"] = median_s(command)
    rows = ([name, f"{it:.1f}", f"{it / torch_s:.1f}"] for name, it in seconds.items())
    print_table(["Command", "Seconds", f"Imports of torch ({torch_s:.2f} s)"], rows)


if __name__ == "__main__":
    main()
