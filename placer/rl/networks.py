"""The form that the grouper and the placer share: one hidden layer, with a neuron in each vector lane."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from placer.simulator.jit import compiled, inlined
from placer.simulator.lanes import LANES, larger, load, store

Features = NDArray[np.float32]

WIDTH = 16
"""The most hidden neurons."""


class Network(NamedTuple):
    """One network's weights for each of several samples, which are the first axis."""

    hidden: Features  # (samples, features, neurons)
    context: Features  # (samples, features of the whole problem, neurons)
    head: Features  # (samples, neurons)
    skip: Features  # (samples, features)

    def packed(self, whole: Features) -> Features:
        """(samples, features + 3, LANES), for `score`: the features' rows, the bias, the floor and the head.

        One more neuron, with no floor, takes the features straight to the score.
        """
        samples, features, neurons = self.hidden.shape
        table = np.zeros((samples, features + 3, LANES), np.float32)
        table[:, :features, :neurons], table[:, :features, WIDTH] = self.hidden, self.skip
        table[:, -3, :neurons], table[:, -2, WIDTH] = whole @ self.context, -1e30
        table[:, -1, :neurons], table[:, -1, WIDTH] = self.head, 1
        return table


@inlined
def summed(weights: Features, total: Any, first_row: int, features: Features) -> Any:
    """Each neuron's `total`, plus what these features give it."""
    for index in range(len(features)):
        total = total + features[index] * load(weights, first_row + index)
    return total


@inlined
def bias(weights: Features) -> Any:
    return load(weights, len(weights) - 3)


@inlined
def score(weights: Features, total: Any, scratch: Features) -> float:
    """The network's output, from its neurons' totals. `scratch` is (1, LANES)."""
    store(scratch, 0, larger(total, load(weights, len(weights) - 2)) * load(weights, len(weights) - 1))
    output = 0.0
    for neuron in range(WIDTH + 1):
        output += scratch[0, neuron]
    return output


@compiled
def score_rows(weights: Features, rows: Features) -> Features:
    scores, scratch = np.empty(len(rows), np.float32), np.empty((1, LANES), np.float32)
    for row in range(len(rows)):
        scores[row] = score(weights, summed(weights, bias(weights), 0, rows[row]), scratch)
    return scores


def score_rows_in_torch(weights: Features, rows: Features, device: str, dtype: str) -> Features:
    """`score_rows` for every sample at once, on any device and in any precision: (samples, rows)."""
    import torch

    tables, inputs = (
        torch.from_numpy(np.ascontiguousarray(it)).to(device, getattr(torch, dtype))
        for it in (weights[..., : WIDTH + 1], rows)
    )
    outputs = torch.maximum(inputs @ tables[:, :-3] + tables[:, -3:-2], tables[:, -2:-1])
    return (outputs @ tables[:, -1, :, None])[..., 0].float().cpu().numpy()
