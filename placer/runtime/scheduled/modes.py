"""Sets a thread's grad mode, autocast and hooks for saved tensors as a traced call had them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch.autograd.graph import saved_tensors_hooks

from placer.runtime.autocast import settings_of, with_settings
from placer.runtime.scheduled.trace import Autocast, Modes


@contextmanager
def in_modes(modes: Modes) -> Iterator[None]:
    with ExitStack() as stack:
        if modes.with_grad != torch.is_grad_enabled():
            stack.enter_context(torch.set_grad_enabled(modes.with_grad))
        if set(settings_of(modes.autocast.device_types).values()) != {modes.autocast.dtype}:
            stack.enter_context(autocasting(modes.autocast))
        if modes.hooks:
            stack.enter_context(saved_tensors_hooks(*modes.hooks))
        yield


@contextmanager
def autocasting(autocast: Autocast) -> Iterator[None]:
    """A `torch.autocast` block for all the types of device at once, which is how the plan was costed."""
    torch.autocast_increment_nesting()
    try:
        with with_settings(dict.fromkeys(autocast.device_types, autocast.dtype)):
            yield
    finally:
        if torch.autocast_decrement_nesting() == 0:
            torch.clear_autocast_cache()
