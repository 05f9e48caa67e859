"""The benchmark models, each with its hand layout and its number of GPUs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import placer
from graphs import experts, inception, nmt, resnet, rnnlm, transformer


@dataclass(frozen=True)
class Model:
    name: str
    build: Callable[[], dict[str, Any]]  # `from_torch`'s arguments
    hand_layout: Callable[[Sequence[str]], dict[str, str]]  # from GPUs' names to `devices=` or `pin=`
    gpus: int

    def graph(self) -> placer.Graph:
        return replace(placer.from_torch(**self.build()), name=self.name)

    def machine(self, kind: str = "t4") -> placer.Machine:
        return placer.Machine.load(f"{self.gpus}x {kind} + cpu")

    def layout(self, machine: placer.Machine) -> dict[str, str]:
        """The hand layout on the machine's GPUs."""
        return self.hand_layout([device.name for device in machine.devices if not device.is_cpu])


SUITE = {
    model.name: model
    for model in (
        Model("inception", inception.build, inception.hand_layout, 2),
        Model("resnet", resnet.build, resnet.hand_layout, 2),
        Model("rnnlm", rnnlm.build, partial(rnnlm.hand_layout, 2), 2),
        Model("nmt2", nmt.nmt2, partial(nmt.hand_layout, 2), 2),
        Model("nmt4", nmt.nmt4, partial(nmt.hand_layout, 4), 4),
        Model("nmt8", nmt.nmt8, partial(nmt.hand_layout, 8), 8),
        Model("transformer", transformer.build, partial(transformer.hand_layout, 6), 4),
        Model("experts", experts.build, partial(experts.hand_layout, 8), 4),
        Model("nmt8-unrolled", nmt.nmt8_unrolled, partial(nmt.hand_layout, 8), 8),
    )
}
