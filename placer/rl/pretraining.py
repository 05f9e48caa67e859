"""Pre-training: lessons in turn, each of which moves the weights, with a checkpoint to resume from."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterator

import numpy as np

from placer.errors import InputError
from placer.files import PathLike, check_writable
from placer.rl.agents import agent_named
from placer.rl.lessons import Outcome
from placer.rl.policy import Course, Policy, load_policy, save_policy
from placer.rl.samplers import Sampler

SAVE_SECONDS = 10.0


def opened(course: Course, path: PathLike) -> Policy:
    """The checkpoint at `path`, or an untrained policy if there is none."""
    check_writable(path)
    if not os.path.isfile(os.path.expanduser(path)):
        return Policy(course, 0, agent_named(course.agent).untrained(np.random.default_rng(course.seed)))
    policy = load_policy(path)
    if (saved := policy.course) != course:
        graphs = "other graphs" if saved.graphs != course.graphs else "these graphs"
        raise InputError(
            f"{path} is another run: --agent {saved.agent} --lessons {saved.lessons} --seed {saved.seed},"
            f" on {graphs}. Ask for the same to resume it, or choose another file."
        )
    return policy


def pretrain(policy: Policy, path: PathLike, sampler: Sampler) -> Iterator[tuple[Policy, Outcome]]:
    """Give the lessons that remain, and yield after each. Outcomes count in order, whichever ends first."""
    lessons, saved_at = policy.course.lessons, time.monotonic()
    running: deque[Callable[[], Outcome]] = deque()
    try:
        while policy.done < lessons:
            while len(running) < sampler.depth and policy.done + len(running) < lessons:
                running.append(sampler.start(policy.done + len(running), policy.weights))
            outcome = running.popleft()()
            rate = np.float32(min(1, 1.5 * (1 - policy.done / lessons)))
            policy = Policy(policy.course, policy.done + 1, policy.weights + rate * outcome.change)
            if time.monotonic() - saved_at >= SAVE_SECONDS:
                save_policy(policy, path)
                saved_at = time.monotonic()
            yield policy, outcome
    finally:
        save_policy(policy, path)
