"""An agent's trained weights, and their file."""

import functools
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from placer.errors import InputError
from placer.files import PathLike, check_format, read_json, write_json
from placer.rl.agents import AGENTS, agent_named
from placer.rl.networks import Features

FORMAT = "placer-policy"
VERSION = 1

MOST_WEIGHT = 1e6


@dataclass(frozen=True)
class Course:
    """What a pre-training run was asked for. Only the same one resumes it."""

    agent: str
    lessons: int
    seed: int
    graphs: str  # "generated", or a digest of the user's

    @property
    def demonstrations(self) -> int:
        """How many of the first lessons are plans to imitate."""
        return self.lessons // 10 if self.agent == "hierarchical" else 0


@dataclass(frozen=True, eq=False)
class Policy:
    course: Course
    done: int  # lessons
    weights: Features  # (regimes, the agent's size)


def save_policy(policy: Policy, path: PathLike) -> None:
    weights = [[float(str(weight)) for weight in row] for row in policy.weights]  # float32's shortest digits
    fields = {**asdict(policy.course), "done": policy.done, "weights": weights}
    write_json(path, {"format": FORMAT, "version": VERSION, **fields})


def load_policy(path: PathLike) -> Policy:
    return read_json(path, _from_dict)


@functools.cache
def shipped_policy() -> Policy:
    return load_policy(Path(__file__).with_name("shipped.json"))


def _from_dict(document: Any) -> Policy:
    check_format(document, FORMAT, VERSION)
    course = Course(document["agent"], document["lessons"], document["seed"], str(document["graphs"]))
    if course.agent not in AGENTS:
        raise InputError(f"this policy is for an agent {course.agent!r}, which is unknown. Upgrade placer.")
    counts = course.lessons, course.seed, document["done"]
    if not all(type(count) is int and count >= 0 for count in counts) or document["done"] > course.lessons:
        raise ValueError("its counts of lessons and its seed are not whole numbers in their range")
    weights = np.array(document["weights"], np.float64)
    shape = agent_named(course.agent).untrained(np.random.default_rng(0)).shape
    if weights.shape != shape or not (abs(weights) <= MOST_WEIGHT).all():
        raise ValueError(f"its weights are not {shape[0]} lists of {shape[1]:,} numbers of ordinary size")
    return Policy(course, document["done"], weights.astype(np.float32))
