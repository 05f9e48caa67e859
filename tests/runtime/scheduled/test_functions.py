"""Custom autograd functions. None has the true derivative, so a backward that is skipped is found out."""

import numpy as np
import pytest
import torch
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from placer.errors import InputError, PlacerWarning
from tests.runtime.scheduled.cases import STAND_INS, assert_same, assert_trains_alike, scheduled_twin
from tests.runtime.scheduled.test_semantics import X, everywhere, step, two_layers


class Reversed(Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.factor * gradient, None


class Doubled(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        ctx.save_for_backward(x.mul_(2))
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


class Sorted(Function):
    @staticmethod
    def forward(ctx, x):
        values, order = x.sort()
        spread = x.std()
        ctx.mark_non_differentiable(order, spread)
        ctx.save_for_backward(None, order)
        return "sorted", order, values, spread, x * 3

    @staticmethod
    @once_differentiable
    def backward(ctx, name, order, values, spread, unused):
        return values.gather(1, ctx.saved_tensors[1]) + unused + spread


class WithSetup(Function):
    @staticmethod
    def forward(factor, x, y, shift=1.0):
        return x * y * factor + shift

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[1], output)

    @staticmethod
    def backward(ctx, gradient):
        x, output = ctx.saved_tensors
        return None, gradient * output, gradient * x if ctx.needs_input_grad[2] else None, None


class WithAttributes(Function):
    @staticmethod
    def forward(ctx, x, weight):
        result = x @ weight
        ctx.kept, ctx.result, ctx.device = {"positive": [x > 0], "weight": weight}, result, x.device
        return result

    @staticmethod
    def backward(ctx, gradient):
        ones = torch.ones(4, 4, device=ctx.device)
        return gradient * ctx.kept["positive"][0] * ctx.result, ones + ctx.kept["weight"]


class Outer(Function):
    @staticmethod
    def forward(ctx, x):
        return Reversed.apply(Reversed.apply(x, 1.0).sin(), 2.0) + 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 0.5


class WithOwnGraph(Function):
    @staticmethod
    def forward(ctx, x):
        with torch.enable_grad():
            ctx.leaf = x.detach().requires_grad_()
            ctx.root = ctx.leaf.sin()
        return ctx.root.detach() * 2

    @staticmethod
    def backward(ctx, gradient):
        return torch.autograd.grad(ctx.root, ctx.leaf, gradient)


class InNumpy(Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.signs = np.sign(x.detach().numpy())
        return torch.from_numpy(np.tanh(x.detach().numpy()) * factor)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.from_numpy(ctx.signs).to(gradient.device), None


class WritesInNumpy(Function):
    @staticmethod
    def forward(ctx, x):
        result = torch.empty_like(x)
        np.cos(x.detach().numpy(), out=result.numpy())
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


class Normalized(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.scale = x.abs().max().item()
        return x / ctx.scale

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.scale


def sort(self, x):
    _, order, values, spread, _ = Sorted.apply(self.a(x))
    return self.b(values) * spread, order


def write_to_the_argument(self, x):
    y = self.a(x)
    row = y[0]
    Doubled.apply(y)
    return self.b(y) + row


def write_to_the_result(self, x):
    return self.b(Outer.apply(self.a(x)).relu_())


def give_a_stale_view(self, x):
    y = self.a(x)
    part = y[:2]
    y.mul_(2)
    return self.b(Reversed.apply(part, 2.0))


CASES = {
    "returns its input": lambda self, x: self.b(Reversed.apply(self.a(x), 2.0)),
    "last": lambda self, x: Reversed.apply(self.b(self.a(x)), 2.0),
    "returns a weight": lambda self, x: (self.a(x), Reversed.apply(self.b.bias, 3.0)),
    "of a weight": lambda self, x: self.b(x @ Reversed.apply(self.a.weight, 3.0)),
    "back to back": lambda self, x: self.b(Outer.apply(Reversed.apply(Outer.apply(self.a(x)), 3.0))),
    "after one with no gradient": lambda self, x: WithSetup.apply(2.0, *[self.a(x), Outer.apply(x)]),
    "in place": write_to_the_argument,
    "written to": write_to_the_result,
    "stale view": give_a_stale_view,
    "mixed outputs": sort,
    "setup_context": lambda self, x: WithSetup.apply(2.0, self.a(x), self.b(x)),
    "one input twice": lambda self, x: WithSetup.apply(2.0, *[self.a(x)] * 2),
    "attributes": lambda self, x: WithAttributes.apply(self.a(x), self.b.weight),
    "own graph": lambda self, x: self.b(WithOwnGraph.apply(self.a(x))),
    "in a real trace": lambda self, x: self.b(Outer.apply(self.a(x))) if x.max() < 2 else x,
}


@everywhere
@pytest.mark.parametrize("name", CASES)
def test_a_function_gives_the_plain_models_results_and_gradients(name, devices):
    torch.manual_seed(0)
    model = two_layers(CASES[name])
    scheduled = scheduled_twin(model, X, devices)
    assert_trains_alike(scheduled, model, step, steps=2)
    with torch.no_grad():
        assert_same(scheduled(X), model(X))


@everywhere
@pytest.mark.parametrize(
    "function", [lambda y: InNumpy.apply(y, 2.0), WritesInNumpy.apply, Normalized.apply], ids=range(3)
)
def test_a_function_that_computes_outside_torch_runs_at_each_call(function, devices):
    torch.manual_seed(0)
    model = two_layers(lambda self, x: self.b(function(self.a(x))))
    scheduled = scheduled_twin(model, X, devices)
    with pytest.warns(PlacerWarning, match="computes outside torch"):
        assert_trains_alike(scheduled, model, step)
    with pytest.warns(PlacerWarning, match="computes outside torch"), torch.no_grad():
        assert_same([scheduled(X), scheduled(-X)], [model(X), model(-X)])


def close_over_a_tensor(self, x):
    y = self.a(x)

    class Local(Function):
        forward = staticmethod(lambda ctx, x: x + 1)
        backward = staticmethod(lambda ctx, gradient: gradient * y)

    return Local.apply(y)


def write_to_a_view(self, x):
    y = self.a(x)
    Doubled.apply(y[:2])
    return self.b(y)


@pytest.mark.parametrize(
    ("function", "cause"), [(close_over_a_tensor, "through a closure"), (write_to_a_view, "writes to a view")]
)
def test_a_function_that_cannot_be_repeated_is_refused(function, cause):
    with pytest.raises(InputError, match=f"{cause}.*runtime='eager'"):
        scheduled_twin(two_layers(function), X, STAND_INS)(X)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="needs TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_gradient_passes_through_compiled_code():
    @torch.jit.script
    def gate(x: torch.Tensor) -> torch.Tensor:
        return x * x.sigmoid()

    torch.manual_seed(0)
    model = two_layers(lambda self, x: self.b(gate(self.a(x))))
    assert_trains_alike(scheduled_twin(model, X), model, step)
