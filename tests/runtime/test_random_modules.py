import pytest

from tests.runtime.random_modules import OverMargin, run_case

pytestmark = pytest.mark.filterwarnings("ignore")

# Autograd sums two gradients in place, except on a tensor subclass such as the stand-ins'.
OVER_THE_MARGIN = {("eager", 14)}


@pytest.mark.parametrize("seed", range(50))
@pytest.mark.parametrize("runtime", ["eager", "scheduled"])
def test_a_random_module_computes_what_the_plain_one_does_within_the_planned_memory(runtime, seed, request):
    if (runtime, seed) in OVER_THE_MARGIN:
        request.applymarker(pytest.mark.xfail(raises=OverMargin, strict=True))
    assert run_case(seed, runtime) == "equal"
