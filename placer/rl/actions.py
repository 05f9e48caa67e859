"""The actions that policy gradient samples: Gaussian offsets from the networks' prediction.

A rollout makes thousands of choices and gets one reward, so independent noise on each choice learns too
slowly. An action instead moves all the scores together along a few directions, as in state-dependent
exploration (Raffin et al., 2021), and moves the decoder's weights, as in PGPE (Sehnke et al., 2010). So parts
of a graph that look alike are treated alike. The directions come from the features, not from inside the
networks, so any module that returns scores can be trained.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from placer.rl.compiled_perceptron import WIDTH, Features, packed
from placer.rl.config import NoiseConfig
from placer.rl.decoder import FEATURES, SETTINGS
from placer.rl.policy import Prediction
from placer.simulator.jit import compiled

RIDGE = 0.05
"""Of the directions' mean square, so that nearly parallel ones do not blow up the gradient."""

_DECODER_SIZES = (FEATURES * WIDTH, WIDTH, WIDTH, FEATURES, len(SETTINGS))
_DECODER_CUTS = np.cumsum(_DECODER_SIZES)[:-1]


class Action(NamedTuple):
    edge_scores: Features  # (edges,)
    device_scores: Features  # (units, devices)
    decoder: Features  # its packed weights
    settings: Features


class ActionSpace:
    """Coordinates in which the prediction is at zero, and the exploration has a standard deviation of one."""

    def __init__(self, data: Data, prediction: Prediction, noise: NoiseConfig, rng: np.random.Generator):
        self._prediction = prediction
        self._edges, self._devices, self._decoder = (it.detach().numpy() for it in prediction[:3])
        self._edge_directions = _edge_directions(data, self._edges, noise, rng)
        self._device_directions = _device_directions(data, prediction, noise, rng)
        self._spread = np.repeat(np.array([*noise.decoder, noise.settings], np.float32), _DECODER_SIZES)
        self._cuts = np.cumsum([len(self._edge_directions), len(self._device_directions)])
        self.size = int(self._cuts[-1]) + len(self._spread)

    def mean(self) -> Tensor:
        """Zeros, whose gradient reaches the networks: the coordinates that their outputs project to."""
        edges, devices, decoder = (it.flatten() - it.detach().flatten() for it in self._prediction[:3])
        projected = _projected(edges, self._edge_directions), _projected(devices, self._device_directions)
        return torch.cat([*projected, decoder / torch.from_numpy(self._spread)])

    def action(self, coordinates: Features) -> Action:
        edges, devices, decoder = np.split(coordinates, self._cuts)
        hidden, bias, head, skip, settings = np.split(self._decoder + self._spread * decoder, _DECODER_CUTS)
        return Action(
            _moved(self._edges, self._edge_directions, edges),
            _moved(self._devices.ravel(), self._device_directions, devices).reshape(self._devices.shape),
            packed(hidden.reshape(FEATURES, WIDTH), bias, head, skip),
            settings,
        )


def _edge_directions(data: Data, scores: Features, noise: NoiseConfig, rng: np.random.Generator) -> Features:
    """(directions, edges): the features, the scores themselves, and random functions of the two ends."""
    x, (source, target) = data.x.numpy(), data.edge_index.numpy()
    mixes = rng.standard_normal((2, noise.directions, x.shape[1]), np.float32) / 2
    ends = np.einsum("ekf,nf->ekn", mixes, x)
    features = data.edge_attr.shape[1]
    directions = np.empty((features + 1 + noise.directions, len(scores)), np.float32)
    directions[:features], directions[features] = data.edge_attr.numpy().T, _bounded(scores)
    for row, of_source, of_target in zip(directions[features + 1 :], *ends, strict=True):
        row[:] = np.sin(of_source[source] + of_target[target]) / 2
    directions *= noise.edges
    return directions


def _device_directions(
    data: Data, prediction: Prediction, noise: NoiseConfig, rng: np.random.Generator
) -> Features:
    """(directions, units × devices): the features, the scores themselves, and random scores that are shared
    within each module or each coarse group. Adding the same to every device changes nothing, so each
    direction is centred.
    """
    scores = prediction.device_scores.detach().numpy()
    features = data.pair.shape[2]
    directions = np.empty((features + 1 + 2 * noise.directions, *scores.shape), np.float32)
    directions[:features], directions[features] = data.pair.numpy().transpose(2, 0, 1), _bounded(scores)
    directions[: features + 1] *= noise.positions
    labels = data.module.numpy(), prediction.member[0].numpy()
    for rows, label in zip(np.split(directions[features + 1 :], 2), labels, strict=True):
        for row in rows:
            row[:] = noise.layouts * rng.standard_normal((label.max() + 1, row.shape[1]), np.float32)[label]
    directions -= directions.mean(axis=2, keepdims=True)
    return directions.reshape(len(directions), -1)


def _bounded(scores: Features) -> Features:
    return np.asarray(scores / np.sqrt(1 + np.square(scores).sum() / max(scores.size, 1)))


def _projected(scores: Tensor, directions: Features) -> Tensor:
    """The coordinates that best explain `scores`, by ridge regression."""
    rows = torch.from_numpy(directions)
    gram = rows @ rows.T
    ridge = RIDGE * gram.diagonal().mean() + 1e-6
    coordinates: Tensor = torch.linalg.solve(gram + torch.diag(ridge.expand(len(rows))), rows @ scores)
    return coordinates


@compiled
def _moved(scores: Features, directions: Features, coordinates: Features) -> Features:
    """`scores + coordinates @ directions`, without the threads that BLAS would take from the search."""
    moved = scores.copy()
    for row in range(len(directions)):
        step = coordinates[row]
        for at in range(len(moved)):
            moved[at] += step * directions[row, at]
    return moved
