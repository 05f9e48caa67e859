import subprocess
import sys

import numba
import pytest

from placer.api import precompile

SIGNATURES = """
import numba, placer
from placer.api.precompile import score_a_batch
from placer.simulator import kernels, program
from tests.cases import graph_of, machine_of

score_a_batch()
functions = [it for module in (kernels, program) for it in vars(module).values()]
loaded = {it: len(it.signatures) for it in functions if hasattr(it, "signatures") and it.stats.cache_path}
graph = graph_of(dict.fromkeys("abc", 1), [("a", "b", 5), ("a", "c", 5)])
placer.place(graph, machine_of("gpu", "gpu"), method="random", evals=64)
others = [it.__name__ for it, count in loaded.items() if 0 < count < len(it.signatures)]
print(sum(map(bool, loaded.values())), others)
"""


@pytest.fixture
def started(monkeypatch):
    """The children, which only sleep."""
    children, start = [], subprocess.Popen

    def sleeping(_, **options):
        children.append(start([sys.executable, "-c", "import time; time.sleep(60)"], **options))
        return children[-1]

    monkeypatch.setattr(subprocess, "Popen", sleeping)
    monkeypatch.setattr(precompile, "usable_cores", lambda: 2)
    return children


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return numba.njit(cache=True)(lambda x: x)


def test_one_child_starts_at_the_first_compilation_and_ends_with_an_interrupt(started, kernel):
    def interrupted():
        assert not started
        kernel(1), kernel(1.0)
        assert [it.poll() for it in started] == [None]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), precompile.precompiling():
        interrupted()
    assert started[0].returncode is not None


def test_no_child_starts_outside_a_search_or_for_what_is_compiled_or_cannot_be_cached(started, kernel):
    kernel(1)
    with precompile.precompiling():
        kernel(1), numba.njit(lambda x: x)(1)
    assert not started


def test_a_users_function_in_object_mode_compiles_during_a_search(started):
    @numba.jit(forceobj=True, looplift=True)
    def total(count):
        result = 0
        for number in range(count):
            result += number
        return result

    with precompile.precompiling():
        assert total(4) == 6
    assert total.overloads[total.signatures[0]].lifted
    assert not started


def test_a_program_that_embeds_python_is_not_started_again(started, kernel, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/opt/studio/bin/studio")
    with precompile.precompiling():
        kernel(1)
    assert not started


@pytest.mark.slow
def test_the_child_compiles_for_the_types_that_a_search_uses():
    output = subprocess.run([sys.executable, "-c", SIGNATURES], capture_output=True, text=True, check=True)
    count, others = output.stdout.split(maxsplit=1)
    assert (int(count) > 1, others) == (True, "[]\n")
