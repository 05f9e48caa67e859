"""Checkpoints and custom autograd functions, whose code runs again after the model's call has ended."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import placer
from tests.runtime.eager.cases import (
    Model,
    assert_same,
    assert_trains_alike,
    by_module,
    gradients,
    placed,
    random_plan,
)

X = torch.linspace(-1, 1, 12).view(3, 4)


class Product(torch.autograd.Function):
    """Saves a result, has one with no gradient, and takes an argument that is no tensor."""

    @staticmethod
    def forward(ctx, x, factor, y):
        product, signs = (x * y).view(3, 4), x > 0
        ctx.save_for_backward(product, signs)
        ctx.mark_non_differentiable(signs)
        ctx.factor = factor
        return product, signs, x + y

    @staticmethod
    def backward(ctx, gradient, _, other):
        product, signs = ctx.saved_tensors
        if ctx.factor is None:
            raise ValueError
        return gradient * product * ctx.factor + other, None, gradient * signs


class Second(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        return y

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


def two(function, **attributes):
    torch.manual_seed(0)
    return Model(function, a=nn.Linear(4, 4), b=nn.Linear(4, 4), **attributes)


def product(m, x):
    return Product.apply(m.a(x), m.factor, m.b(x))[0]


def nested(outer, inner):
    def forward(m, x):
        def block(h):
            return checkpoint(lambda it: m.b(it).sin() * it, h, use_reentrant=inner).cos() * m.a(h)

        return checkpoint(block, m.a(x), use_reentrant=outer)

    return forward


def stale_view(m, x):
    y = m.a(x)
    view = y[:]
    y.mul_(2)
    return Product.apply(view, 2, m.b(x))[0]


FORWARDS = {
    "a view whose base was written to": stale_view,
    "several results": product,
    "two in a row": lambda m, x: Product.apply(product(m, x), 2, m.b(x))[::2],
    "a function in a checkpoint": lambda m, x: checkpoint(product, m, x, use_reentrant=False),
    "a checkpoint after a function": lambda m, x: checkpoint(m.b, product(m, x), use_reentrant=True),
    **{f"nested {outer} {inner}": nested(outer, inner) for outer in (False, True) for inner in (False, True)},
}


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("name", FORWARDS)
def test_gradients_are_the_plain_models_on_any_devices(name):
    plain = two(FORWARDS[name], factor=3)
    graph = placer.from_torch(plain, X)  # planned for inference, so that a region's ops are scattered
    for seed in range(5):
        assert_trains_alike(placed(copy.deepcopy(plain), random_plan(graph, seed)), copy.deepcopy(plain), X)


def spread():
    plain = two(product, factor=3)
    return placed(
        copy.deepcopy(plain), by_module(plain, X, {"a": "cpu", "b": "cuda:1"}, training=True)
    ), plain


def test_a_functions_graph_can_be_retained_and_is_otherwise_freed():
    model, plain = spread()
    for module in (plain, model):
        output = module(X)
        loss, saved = output.sum(), weakref.ref(output.untyped_storage())
        del output
        loss.backward(retain_graph=True)
        loss.backward()
    assert_same(gradients(model), gradients(plain))
    gc.collect()
    assert saved() is None
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


@pytest.mark.parametrize("is_spread", [True, False])
def test_a_backward_that_fails_leaves_no_step_behind(is_spread):
    plain = two(product, factor=3)
    devices = {"a": "cuda:1"} if is_spread else {"": "cpu", "a/linear": "cpu"}
    plan = placer.simulate(
        placer.from_torch(plain, X), "2x t4 + cpu", {"": "cuda:0", **devices}, weights="cuda:1"
    )
    model = placed(copy.deepcopy(plain), plan)
    with mock.patch.object(model, "factor", None), pytest.raises(ValueError, match=r"^$"):
        model(X).sum().backward()
    assert torch._C._len_torch_function_stack() == 0
    assert model(X.to("lazy:3")).device == torch.device("lazy:3")
    model.zero_grad()
    assert_trains_alike(model, plain, X)


def test_a_function_whose_gradients_cannot_be_routed_is_refused():
    model = two(lambda m, x: Second.apply(m.a(x), m.b(x)) * 2)
    placed(model, by_module(model, X, {"b": "cuda:1"}))
    with pytest.raises(placer.InputError, match=r"Second .* Pin the module"):
        model(X)


@pytest.fixture
def own_generator():
    """Gives the stand-ins a random state of their own, which a test moves on as a random op would."""
    state = torch.zeros(1)
    functions = {"get_rng_state": lambda _: state.clone(), "set_rng_state": lambda new, _: state.copy_(new)}
    with mock.patch.multiple(torch.lazy, **functions):
        yield state


@pytest.mark.parametrize("where", ["inside", "inside, reentrant", "around"])
def test_a_recomputation_draws_the_same_numbers_on_a_device_that_no_argument_is_on(where, own_generator):
    def noisy(m, h):
        hidden = m.b(h)
        with torch._C.DisableTorchFunction():
            drawn.append(own_generator.add_(1).item())
        return hidden * hidden

    def forward(m, x):
        if m.is_inside:
            return checkpoint(noisy, m, m.a(x), use_reentrant="reentrant" in where)
        return noisy(m, m.a(x))

    drawn, model = [], two(forward, is_inside=False)
    plan = placer.simulate(
        placer.from_torch(two(lambda m, x: m.b(m.a(x))), X), "t4 + cpu", {"": "cpu", "b": "cuda:0"}
    )
    placed(model, plan).is_inside = where != "around"
    output = checkpoint(model, X, use_reentrant=False) if where == "around" else model(X)
    own_generator.add_(10)
    output.sum().backward()
    assert (drawn, own_generator.item()) == ([1, 1], 11)


def test_a_reentrant_checkpoint_around_a_model_with_dropout_is_refused():
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout())
    placed(model, by_module(model, X, {}, training=True))
    with pytest.raises(placer.InputError, match="use_reentrant=False"):
        checkpoint(model, X.clone().requires_grad_(), use_reentrant=True)
