"""The `placer` command. Each subcommand imports what is slow to load only when it runs."""

import gc
import os
import re
import sys
from collections.abc import Sequence

YOUNG_COLLECTIONS = 1000
"""How many come before a full collection of garbage. Python's default is 10."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command line, by default the process's own, and exit with its code."""
    if arguments is None:
        # Importing and compiling make millions of objects that stay, which full collections scan in vain.
        gc.set_threshold(*gc.get_threshold()[:2], YOUNG_COLLECTIONS)
    try:
        from placer.cli.app import app

        app(_with_ray_address(sys.argv[1:] if arguments is None else arguments), prog_name="placer")
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    finally:
        if arguments is None:
            gc.freeze()  # the process is ending, and collecting torch's objects would delay that


def _with_ray_address(words: Sequence[str]) -> list[str]:
    """typer has no flag whose value is optional, so a bare `--ray` is given one here.

    The next word is its value, unless that is a flag or the command's argument, as in `--ray model.onnx`.
    """
    return [
        "--ray=local" if word == "--ray" and not _may_be_address(after) else word
        for word, after in zip(words, [*words[1:], ""], strict=False)
    ]


def _may_be_address(word: str) -> bool:
    from placer.cli.options import MODEL_SUFFIXES
    from placer.cluster import is_address

    if is_address(word):
        return True
    suffixes = "|".join(map(re.escape, (*MODEL_SUFFIXES, ".json")))
    is_model = re.search(rf"^hf:|[/\\]|({suffixes})(:|$)", word, re.IGNORECASE)
    return bool(word) and not (word.startswith("-") or is_model or os.path.exists(os.path.expanduser(word)))
