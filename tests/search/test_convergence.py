import math

import pytest
import torch

import placer
from placer.search import convergence
from placer.search.convergence import CONFIG, Convergence
from placer.search.driver import Budget, Search
from placer.search.offload import planner


@pytest.fixture(scope="module")
def chain():
    with torch.device("meta"):
        model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(80)))
        return placer.from_torch(model, torch.zeros(64, 512), training=True)


def test_there_is_no_limit_until_a_plan_fits():
    assert Convergence(ops=10, near_ms=5).seconds == math.inf


def test_each_gain_moves_the_limit_and_a_trifle_does_not():
    limit = Convergence(ops=10, near_ms=5)
    limit.note(0.1, 100, is_split=True)
    assert limit.seconds == 0.1 + CONFIG.patience_seconds
    limit.note(2.0, 99.9, is_split=True)
    assert limit.seconds == 0.1 + CONFIG.patience_seconds
    limit.note(2.0, 90, is_split=True)
    assert limit.seconds == 2.0 * CONFIG.growth


def test_trifles_add_up_to_a_gain():
    limit = Convergence(ops=10, near_ms=5)
    for seconds, step_ms in enumerate([100, 99.8, 99.6]):
        limit.note(seconds, step_ms, is_split=True)
    assert limit.seconds == 2 * CONFIG.growth


def test_one_device_near_the_bound_ends_the_search_for_good():
    limit = Convergence(ops=10, near_ms=100)
    limit.note(0.1, 99, is_split=False)
    limit.note(0.2, 95, is_split=True)
    assert limit.seconds == 0


def test_a_chain_that_fits_one_gpu_needs_no_search(chain):
    plan = placer.place(chain, "2x rtx4090 + cpu")
    assert set(plan.devices.values()) == {"cuda:0"}
    assert plan._record.search.stopped_by in ("near", "bound")
    assert plan._record.search.evals == 0


def test_a_given_limit_is_spent_even_near_the_bound(chain):
    assert placer.place(chain, "2x rtx4090 + cpu", evals=50)._record.search.stopped_by == "evals"


def test_the_bound_counts_the_hosts_time_in_all_three_passes(chain):
    plan = placer.simulate(chain, "2x rtx4090 + cpu")
    assert sum(plan._record.load_ms) < 0.6 * plan.step_ms  # so the GPU's time alone says little
    assert 0.9 * plan.step_ms < plan.lower_bound_ms <= plan.step_ms


@pytest.fixture(scope="module")
def wide():
    """Ten equal layers of 256 MiB. All that a plan can do is to fill the GPU with them."""
    with torch.device("meta"):
        model = torch.nn.Sequential(*(torch.nn.Linear(8192, 8192) for _ in range(10)))
        return placer.from_torch(model, torch.zeros(1, 8192))


@pytest.fixture
def full_searches(monkeypatch):
    """The plans that each search with the networks would have started from."""
    starts = []
    monkeypatch.setattr("placer.api.auto.auto", lambda _, plans: starts.append(plans))
    return starts


@pytest.fixture
def any_gap(monkeypatch):
    """A plan gets its trial however far it is from the bound."""
    monkeypatch.setattr("placer.api.methods.CONVERGENCE", convergence.ConvergenceConfig(trial_gap=100))


def test_an_offload_plan_far_from_the_bound_gets_the_whole_search(wide, full_searches):
    plan = placer.place(wide, "t4:2GiB + cpu")
    assert plan.lower_bound_ms < 0.7 * plan.step_ms
    assert len(full_searches) == 1


@pytest.mark.usefixtures("any_gap")
@pytest.mark.parametrize(
    ("options", "goes_on"), [({}, False), ({"time_limit": 60}, True), ({"min_gain": 0}, True)]
)
def test_an_offload_plan_that_annealing_cannot_beat_ends_a_default_search(
    wide, full_searches, options, goes_on
):
    search = placer.place(wide, "t4:2GiB + cpu", **options)._record.search
    assert bool(full_searches) == goes_on
    assert goes_on or search.stopped_by in ("converged", "near")


@pytest.mark.usefixtures("any_gap")
def test_the_search_goes_on_if_annealing_beats_the_offload_planner(wide, full_searches, monkeypatch):
    def slow_plan(search):  # it leads, but most of the GPU is left empty
        placement = planner.offload(Search(search.simulator, Budget(evals=1))).placement
        placement[len(placement) // 5 :] = 1
        search.offer(plan := search.exact(placement, search.program_order))
        return plan

    monkeypatch.setattr("placer.search.offload.homes.offload", slow_plan)
    monkeypatch.setattr("placer.api.methods.BASELINES", {})
    placer.place(wide, "t4:2GiB + cpu")
    [(planned, annealed)] = full_searches
    assert annealed.timeline.step_ms < 0.9 * planned.timeline.step_ms
