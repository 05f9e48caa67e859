import re
import runpy
import tomllib
from pathlib import Path

import pytest
import torch

from placer import torch_compat
from placer.errors import PlacerError

COMPAT = Path(torch_compat.__file__)
PRIVATE = re.compile(r"\btorch[\w.]*\._[a-zA-Z]|from torch\S* import .*\b_|_getframe|currentframe|f_back")


def test_no_other_module_names_a_private_part_of_torch_or_reads_a_stack_frame():
    users = [it for it in COMPAT.parent.rglob("*.py") if PRIVATE.search(it.read_text(encoding="utf-8"))]
    assert users == [COMPAT]


def test_a_torch_that_lacks_one_is_refused_with_the_releases_that_work(monkeypatch):
    monkeypatch.delattr(torch._C._autograd, "_get_sequence_nr")
    with pytest.raises(PlacerError, match=r"no torch\._C\._autograd\._get_sequence_nr.*pip install") as error:
        runpy.run_path(str(COMPAT))
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))
    (requirement,) = (it for it in project["project"]["dependencies"] if re.match("torch[<>=]", it))
    assert requirement in str(error.value)
