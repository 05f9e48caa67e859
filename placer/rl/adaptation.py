"""Learning during a search. The networks run once, and policy gradient then moves the mean of the actions.

That costs far less than a backward pass through the networks, and leaves them unchanged. Post (Gao et al.,
2018) adapts its logits in the same way.
"""

from collections.abc import Callable, Iterator

import numpy as np
import torch

from placer.interrupts import interrupts_deferred
from placer.rl.actions import ActionSpace
from placer.rl.config import LearnerConfig
from placer.rl.environment import Best, Environment
from placer.rl.inputs import problem_data
from placer.rl.instance import Instance
from placer.rl.policy import Policy, shipped_policy
from placer.rl.reinforce import descend, sampled_loss
from placer.rl.settings import own_modes, own_torch_settings, seeded_networks
from placer.search.driver import Search


class Adaptation:
    def __init__(self, search: Search, instance: Instance, policy: Policy | None, config: LearnerConfig):
        self._instance, self._config = instance, config
        with own_torch_settings():
            with (
                search.budget.clock.paused(),
                interrupts_deferred(),
            ):  # the first optimizer imports much of torch
                policy = shipped_policy() if policy is None else policy
                torch.optim.SGD(policy.parameters())
            self._data = problem_data(instance)
            with torch.no_grad(), seeded_networks(search.rng):
                self._prediction = policy(self._data)

    def runs(self, search: Search, goes_on: Callable[[], bool]) -> Iterator[Best]:
        """The best rollout of each run. A run starts from the prediction, and ends when it stops gaining.

        The first rollout of all is the greedy one.
        """
        config, is_first = self._config, True
        while goes_on():
            environment = Environment(search, self._instance)
            space = ActionSpace(self._data, self._prediction, config.noise, search.rng)
            if is_first:
                environment.greedy_ms(space)
            with own_modes():
                mean = torch.from_numpy(np.zeros(space.size, np.float32)).requires_grad_()
            optimizer, idle, is_first = torch.optim.SGD([mean], config.rate), 0, False
            while idle < config.patience and goes_on():
                best = environment.best
                descend(optimizer, sampled_loss(mean, space, environment, config.samples)[0])
                idle = idle + 1 if environment.best is best else 0
            del space  # before the next is made, since it is large
            if environment.best is not None:
                yield environment.best
