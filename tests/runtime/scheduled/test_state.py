"""Python state that a model reads or changes, against the plain model over several calls."""

import copy
import ctypes
import gc
import itertools
import random
import threading
import weakref
from collections import deque
from contextvars import ContextVar
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import placer
from placer.errors import InputError
from placer.runtime.scheduled import apply_scheduled
from tests.runtime.scheduled.cases import CPUS, STAND_INS, assert_same, gradients, random_plan
from tests.runtime.scheduled.test_semantics import X, two_layers

GAIN = 1.0


@dataclass(slots=True)
class Settings:
    gain: float = 1.0


def placed(make, example=X, devices=STAND_INS, seed=0):
    """Each from a model of its own, since a copy would share closures."""
    models = []
    for _ in range(3):
        torch.manual_seed(0)
        models.append(make())
    record = random_plan(placer.from_torch(models[0], example, training=True), devices, seed)
    return apply_scheduled(models[1], record, devices), models[2]


def scaled_by(read, state):
    return lambda: two_layers(lambda self, x: self.b(self.a(x) * read(self.state)), state=state())


class Registry(dict):
    """It lists keys that it has not loaded yet, as some of transformers' do."""

    def __iter__(self):
        return iter(["unloaded", *self.keys()])


READS = {
    "lazy mapping": (lambda: Registry(a=1.0), lambda it: it["a"], lambda it, gain: it.update(a=gain)),
    "list": (lambda: [[1.0]], lambda it: it[0][0], lambda it, gain: it[0].__setitem__(0, gain)),
    "dict": (lambda: {"a": (1.0,)}, lambda it: it["a"][0], lambda it, gain: it.update(a=(gain,))),
    "set": (lambda: {0.5}, sum, set.add),
    "object": (
        lambda: SimpleNamespace(gain=1.0),
        lambda it: it.gain,
        lambda it, gain: setattr(it, "gain", gain),
    ),
    "slots": (Settings, lambda it: it.gain, lambda it, gain: setattr(it, "gain", gain)),
    "array": (lambda: np.ones(1), lambda it: float(it[0]), np.ndarray.fill),
    "deep tensor": (
        lambda: [(torch.ones(4),)],
        lambda it: it[0][0],
        lambda it, gain: it.__setitem__(0, (torch.full((4,), gain),)),
    ),
    "tensor's attribute": (
        lambda: torch.ones(4),
        lambda it: getattr(it, "gain", 1.0),
        lambda it, gain: setattr(it, "gain", gain),
    ),
    "thread's own": (
        threading.local,
        lambda it: getattr(it, "gain", 1.0),
        lambda it, gain: setattr(it, "gain", gain),
    ),
    "context variable": (lambda: ContextVar("gain"), lambda it: it.get(1.0), ContextVar.set),
    "raw memory": (
        lambda: ctypes.c_double(1),
        lambda it: it.value,
        lambda it, gain: setattr(it, "value", gain),
    ),
    "global": (lambda: None, lambda _: GAIN, lambda _, gain: globals().update(GAIN=gain)),
}


@pytest.mark.parametrize("name", READS)
def test_a_change_between_calls_is_followed(name):
    state, read, change = READS[name]
    scheduled, plain = placed(scaled_by(read, state))
    for gain in (2.0, 3.0, 2.0, 1.0):
        assert_same([scheduled(X), scheduled(X)], [plain(X)] * 2)
        for model in (scheduled, plain):
            change(model.state, gain)


def keep_in_a_slot(self, x):
    y = self.a(x) + self.state[0]
    self.state[0] = y.detach()
    return self.b(y)


def keep_a_window(self, x):
    self.state.append(self.a(x + len(self.state)))
    return self.b(sum(self.state))


def keep_in_an_object(self, x):
    self.state.mean = self.a(x).mean() + getattr(self.state, "mean", 0)
    return self.b(x) * self.state.mean


def add_in_place(self, x):
    self.state += self.a(x)
    return self.b(self.state + 0)


def count_in_an_array(self, x):
    self.state += 1
    return self.a(x) * float(self.state[0])


def forget(self, x):
    if not hasattr(self, "state"):
        self.state = self.a(x)
        return self.b(x)
    y = self.state
    del self.state
    return self.b(y)


def draw_twice(self, x):
    noise = torch.rand(4, generator=self.state)
    return self.a(x).detach().bernoulli(0.5, generator=self.state) + self.b(x) * noise


def draw_after_seeding(self, x):
    own = torch.Generator().manual_seed(5)
    return self.a(x) * torch.rand(4, generator=self.state.manual_seed(3)) + torch.rand(4, generator=own)


WRITES = {
    "slot": (keep_in_a_slot, lambda: [torch.zeros(6, 4)]),
    "window": (keep_a_window, lambda: deque(maxlen=2)),
    "growing list": (keep_a_window, list),
    "object": (keep_in_an_object, SimpleNamespace),
    "in place": (add_in_place, lambda: torch.zeros(6, 4)),
    "array": (count_in_an_array, lambda: np.zeros(1)),
    "deleted": (forget, lambda: torch.ones(6, 4)),
    "generator": (draw_twice, lambda: torch.Generator().manual_seed(1)),
    "seeded generator": (draw_after_seeding, lambda: torch.Generator().manual_seed(3)),
    "iterator": (lambda self, x: self.a(x) * next(self.state), lambda: itertools.count(1)),
    "random": (lambda self, x: self.a(x) * random.random(), lambda: None),
    "numpy's random": (lambda self, x: self.a(x) * np.random.rand(), lambda: None),
    "own random": (lambda self, x: self.a(x) * self.state.random(), lambda: random.Random(0)),
    "numpy's generator": (lambda self, x: self.a(x) * self.state.random(), lambda: np.random.default_rng(0)),
}


@pytest.mark.parametrize("devices", [CPUS, STAND_INS], ids=["cpus", "stand-ins"])
@pytest.mark.parametrize("name", WRITES)
def test_what_forward_keeps_or_draws_carries_over_with_its_gradient(name, devices):
    function, state = WRITES[name]
    results = []
    for model in placed(lambda: two_layers(function, state=state()), devices=devices, seed=1):
        random.seed(0)
        np.random.seed(0)
        outputs = [model(X * step) for step in range(1, 6)]
        sum(output.sin().sum() for output in outputs).backward()
        found = {key: it for key, it in gradients(model).items() if it is not None}
        results.append([outputs, found, torch.tensor([random.random(), np.random.rand()])])
    assert_same(*results)


def test_a_model_that_keeps_its_own_history_is_freed():
    scheduled, _ = placed(lambda: two_layers(add_in_place, state=torch.zeros(6, 4)))
    scheduled(X)
    model = weakref.ref(scheduled.module)
    del scheduled
    gc.collect()
    assert model() is None


def test_a_hook_on_all_modules_acts_until_it_is_removed():
    scheduled, plain = placed(lambda: two_layers(lambda self, x: self.b(self.a(x))))
    with nn.modules.module.register_module_forward_hook(
        lambda it, _, y: 2 * y if type(it) is nn.Linear else y
    ):
        assert_same(scheduled(X), plain(X))
    assert_same(scheduled(X), plain(X))


def test_a_detached_state_cuts_off_the_earlier_steps():
    def forward(self, x):
        self.state = self.a(x + self.state.detach())
        return self.b(self.state)

    models = placed(lambda: two_layers(forward, state=torch.zeros(6, 4)))
    for model in models * 3:
        model(X).sum().backward()
    assert_same(*map(gradients, models))


def test_a_buffer_that_an_op_resizes_and_a_weight_that_one_renormalises_keep_the_change():
    def forward(self, x):
        torch.amax(self.a(x).detach(), 0, out=self.state.resize_(0))
        return self.b(self.table(torch.arange(3))) * self.state

    def make():
        return two_layers(forward, state=torch.zeros(1), table=nn.Embedding(3, 4, max_norm=0.5))

    results = []
    for model in placed(make, devices=CPUS):
        model(X).sum().backward()
        results.append([model.state, model.table.weight, model.table.weight.grad])
    assert_same(*results)


def test_a_hook_has_its_side_effects_at_each_call():
    def watched(model):
        seen = []
        model.a.register_forward_hook(lambda module, args, output: seen.append(output))
        return seen

    results = []
    for model in placed(lambda: two_layers(lambda self, x: self.b(self.a(x)))):
        seen, kept = watched(model), []
        for step in range(4):
            model(X + step)
            kept.append(seen.pop() if step else len(seen))
        (kept[-1].sum() + seen[0].sum()).backward()
        results.append([kept, model.a.weight.grad])
    assert_same(*results)


def test_a_list_that_two_modules_share_stays_shared():
    def make():
        model = two_layers(lambda self, x: self.b(self.a(x)) + self.log.pop(), log=[])
        model.a.log = model.log
        model.a.register_forward_hook(lambda module, args, output: module.log.append(output.sin()))
        return model

    scheduled, plain = make(), make()
    plain.load_state_dict(scheduled.state_dict())
    graph = placer.from_torch(two_layers(lambda self, x: self.b(self.a(x))), X)
    assert_same(apply_scheduled(scheduled, random_plan(graph, CPUS, 0), CPUS)(X), plain(X))


def test_an_argument_gets_the_changes_that_forward_makes():
    def forward(self, batch):
        batch["hidden"] = self.a(batch.pop("x"))
        batch["notes"].append("seen")
        batch["total"].add_(self.b(batch["hidden"]))
        return batch

    def batch():
        return {"x": X, "notes": [], "total": torch.ones(6, 4)}

    results = []
    for model in placed(lambda: two_layers(forward), (batch(),)):
        for given in (batch(), batch()):
            total = given["total"]
            assert model(given) is given
            assert (list(given), given["notes"]) == (["notes", "total", "hidden"], ["seen"])
            total.square().sum().backward()
        results.append([given, gradients(model)])
    assert_same(*results)


def test_a_state_that_aliased_the_input_in_the_trace_need_not_later():
    def forward(self, x):
        y, self.previous = self.a(x - self.previous), x.detach()
        return y

    scheduled, plain = placed(lambda: two_layers(forward, previous=torch.zeros(6, 4)))
    inputs = [X, X, 2 * X, 3 * X]
    assert_same([*map(scheduled, inputs)], [*map(plain, inputs)])


def test_a_model_whose_state_has_settled_is_not_traced_again(capsys):
    def forward(self, x):
        print("traced")
        return self.lstm(keep_in_a_slot(self, x))[0] * torch.rand(4, generator=self.generator)

    def make():
        return two_layers(forward, state=[torch.zeros(6, 4)], lstm=nn.LSTM(4, 4), generator=torch.Generator())

    scheduled, _ = placed(make, devices=CPUS)
    capsys.readouterr()
    for _ in range(4):
        scheduled(X)
    assert capsys.readouterr().out == "traced\n"


def seed_torch(self, x):
    torch.manual_seed(0)
    return self.a(x) + torch.rand(4)


def keep_a_closure(self, x):
    y = self.a(x)
    self.later = lambda: y
    return self.b(y)


@pytest.mark.parametrize(
    ("function", "cause"), [(seed_torch, "random generator"), (keep_a_closure, "a function")]
)
def test_what_cannot_be_repeated_is_refused_and_leaves_the_model_as_it_was(function, cause):
    scheduled, plain = placed(lambda: two_layers(function))
    with pytest.raises(InputError, match=f"{cause}.*runtime='eager'"):
        scheduled(X)
    assert vars(scheduled.module).keys() == vars(plain).keys()
    assert_same(scheduled.state_dict(), plain.state_dict())


def test_inputs_that_overlap_are_refused_if_one_is_written_to():
    model = two_layers(lambda self, x: self.a(x[0].mul_(2)) + x[1])
    scheduled, plain = placed(lambda: copy.deepcopy(model), ([X.clone(), X.clone()],))
    assert_same(scheduled(list(torch.stack([X, X]))), plain(list(torch.stack([X, X]))))
    x = X.clone()
    with pytest.raises(InputError, match=r"x\.0 and x\.1 share memory"):
        scheduled([x, x[:]])
