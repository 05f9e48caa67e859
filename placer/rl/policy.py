"""`Policy`: the grouper, the placer and the decoder, as one module."""

import copy
import functools
import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric.data import Data

from placer.errors import InputError
from placer.files import PathLike
from placer.rl.decoder import Decoder
from placer.rl.grouper import Grouper, group_data
from placer.rl.placer import Placer
from placer.rl.policy_file import PolicyFile, load_weights, read_policy, write_policy
from placer.rl.settings import seeded_networks

AGENT = "hierarchical"
SHIPPED = Path(__file__).with_name("shipped.json")


class Prediction(NamedTuple):
    """What the networks say of a problem, in float32 on the CPU. A greedy rollout follows it exactly."""

    edge_scores: Tensor  # (edges,), with the heuristic prior
    device_scores: Tensor  # (units, devices)
    decoder: Tensor
    member: Tensor  # (levels, units): each unit's group at each level


class Policy(nn.Module):
    """The networks that guide a search. Untrained, they leave every choice to the heuristic prior.

    A `grouper` of your own takes the graph from `rl.features`, and returns a score for each edge. A `placer`
    takes the graph of groups, and returns (groups, devices). Each may be on any device and in any precision.
    """

    def __init__(self, grouper: nn.Module | None = None, placer: nn.Module | None = None) -> None:
        super().__init__()
        for name, network in (("grouper", grouper), ("placer", placer)):
            if not isinstance(network, nn.Module | None):
                raise InputError(f"{name}= takes an instance of a torch.nn.Module, not {network!r}.")
        self.grouper: nn.Module = Grouper().float() if grouper is None else grouper
        self.placer: nn.Module = Placer().float() if placer is None else placer
        self.decoder = Decoder().float()

    def forward(self, data: Data) -> Prediction:
        data = _converted(data, torch.device("cpu"), torch.float32, copy=False)
        edge_scores = data.prior + _output("grouper", self.grouper, data, (data.num_edges,), "(edges,)")
        groups = group_data(data, edge_scores)
        scores = _output("placer", self.placer, groups, groups.pair.shape[:2], "(groups, devices)")
        decoder = _output("decoder", self.decoder, Data(context=data.context, mode=data.mode))
        return Prediction(edge_scores, scores[groups.member].mean(0), decoder, groups.member)

    def save(self, path: PathLike) -> None:
        """Write the weights as JSON. The file holds no code, so `load` needs your own modules again."""
        write_policy(PolicyFile(AGENT, self.state_dict()), path)

    @classmethod
    def load(
        cls,
        path: PathLike | None = None,
        *,
        grouper: nn.Module | None = None,
        placer: nn.Module | None = None,
    ) -> "Policy":
        """A policy from `save` or `placer pretrain`, or else the shipped one.

        For a policy that had a `grouper` or a `placer` of your own, give a module to load its weights into.
        """
        source = SHIPPED if path is None else path
        file = read_policy(source)
        if file.agent != AGENT:
            raise InputError(
                f"{source} is a policy of {file.agent}. Give it to place(method={file.agent!r})."
            )
        with seeded_networks(np.random.default_rng(0)):
            policy = cls(grouper, placer)
        load_weights(policy, file, source)
        return policy


@functools.cache
def shipped_policy() -> Policy:
    """Searches share it, and never change it."""
    return Policy.load().eval()


def inference_copy(policy: Policy) -> Policy:
    """A copy in evaluation mode. Activations that its modules kept are detached, so that they copy."""
    kept = (it for module in policy.modules() for it in vars(module).values() if isinstance(it, Tensor))
    try:
        return copy.deepcopy(policy, {id(it): it.detach().clone() for it in kept if it.grad_fn}).eval()
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"A search works on a copy of the policy, and copying failed ({str(error).partition('.')[0]}). "
            "Detach or delete what your modules keep from one call to the next."
        ) from error


def _converted(data: Data, device: torch.device, dtype: torch.dtype, *, copy: bool = True) -> Data:
    def convert(value: object) -> object:
        if not isinstance(value, Tensor):
            return value
        return value.to(device, dtype if value.is_floating_point() else value.dtype, copy=copy)

    return Data(**{name: convert(value) for name, value in data.items()})


def _output(
    name: str, network: nn.Module, data: Data, shape: tuple[int, ...] | None = None, meaning: str = ""
) -> Tensor:
    """The network's checked result. It gets a copy of `data`, on its own device and in its own precision."""
    tensors = itertools.chain(network.parameters(), network.buffers())
    like = next((it for it in tensors if it.is_floating_point()), data.context)
    scores = network(_converted(data, like.device, like.dtype))
    if not isinstance(scores, Tensor) or (shape is not None and scores.shape != shape):
        found = f"the shape {tuple(scores.shape)}" if isinstance(scores, Tensor) else type(scores).__name__
        raise InputError(
            f"The {name} returned {found}. Have it return a tensor of the shape {meaning}, which is "
            f"{tuple(shape or ())} here."
        )
    scores = scores.to("cpu", torch.float32)
    if not scores.isfinite().all():
        raise InputError(
            f"The {name} returned NaN or infinity. Check its weights, and its code for a division by zero or "
            "the logarithm of a negative feature."
        )
    return scores
