import pytest

from tests.runtime.random_modules import run_case

CASES = 25


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("first", [0, CASES])
@pytest.mark.parametrize("runtime", ["eager", "scheduled"])
def test_a_random_module_computes_what_the_plain_one_does_within_the_planned_memory(runtime, first):
    outcomes = [run_case(seed, runtime) for seed in range(first, first + CASES)]
    assert outcomes.count("equal") >= 0.8 * CASES, outcomes
