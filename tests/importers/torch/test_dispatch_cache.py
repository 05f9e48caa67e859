import gc

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from graphs import experts, nmt
from placer import InputError, from_torch
from placer.importers.torch.recording import dispatch_cache


class Lookalikes(nn.Module):
    """Calls that differ only in a scalar's type, a stride, an offset or a constant."""

    def forward(self, counts, table):
        sums = [counts + step for step in (1, 1.0, True, 1)]
        copies = [part.clone().contiguous() for part in (table, table.T, table)]
        halves = [half[0].add_(1) for half in (table * 2).chunk(2)]
        return sums, copies, halves, [table[: int(torch.tensor(float(rows)) + 1)] for rows in (1, 2)]


class Repeats(nn.Module):
    """Repeated calls that write, read in part or depend on a setting, some inside a checkpoint."""

    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(64, 4), nn.BatchNorm1d(4)
        self.layer = nn.Linear(4, 4)

    def block(self, hidden):
        return self.norm(self.layer(hidden)).relu_().exp()

    def forward(self, tokens):
        hidden, matmul = 0, torch.backends.cuda.matmul
        before = matmul.fp32_precision
        for step in range(8):
            matmul.fp32_precision = "tf32" if step in (3, 7) else before
            hidden = self.table(tokens).add_(hidden)
            hidden = checkpoint(self.block, hidden, use_reentrant=False) if step > 3 else self.block(hidden)
        matmul.fp32_precision = before
        return hidden


@pytest.mark.parametrize(
    "build",
    [
        lambda: nmt.build(layers=2, steps=3),
        lambda: nmt.build(layers=1, steps=3, fused=False),
        lambda: experts.build(layers=2, experts=2) | {"autocast": torch.bfloat16},
        lambda: {"model": Lookalikes(), "args": (torch.arange(4), torch.zeros(4, 4))},
        lambda: {"model": Repeats(), "args": torch.arange(3), "training": True},
    ],
)
def test_cached_results_give_the_graph_that_torchs_own_give(build, monkeypatch, tmp_path):
    from_torch(**build()).save(tmp_path / "cached.json")
    monkeypatch.setattr(dispatch_cache, "_follows_layouts", lambda function: False)
    monkeypatch.setattr(dispatch_cache.DispatchCache, "detached", lambda self, tensor: tensor.detach())
    from_torch(**build()).save(tmp_path / "uncached.json")
    assert (tmp_path / "cached.json").read_text() == (tmp_path / "uncached.json").read_text()


def test_the_collector_runs_again_after_an_import_that_fails():
    with pytest.raises(InputError):
        from_torch(nn.Linear(2, 2, device="meta"), torch.zeros(3, device="meta"))
    assert gc.isenabled()


def test_a_write_through_a_view_without_grad_lets_the_gradient_pass():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, inputs):
            hidden = self.first(inputs)
            with torch.no_grad():
                hidden[0] *= 2
            return self.second(hidden)

    graph = from_torch(Model(), torch.randn(3, 4), training=True)
    assert (graph.weights.gradient >= 0).all()
    assert graph.flops == 5 * 2 * 3 * 4 * 4
