"""The text that a pickled placed model holds beside the plain one: its plan, and where that runs."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from placer.errors import InputError
from placer.files import check_format
from placer.simulator.record import PlanRecord

FORMAT = "placer-placed-model"
VERSION = 1


class Saved(NamedTuple):
    record: PlanRecord
    devices: Sequence[str]  # torch's name for each of the machine's devices
    fields: Mapping[str, Any]  # what the runtime has to know of the model, as JSON holds it


def saved_text(saved: Saved) -> str:
    from placer.simulator.plan_file import plan_text

    header = {"format": FORMAT, "version": VERSION, "devices": list(saved.devices)}
    return json.dumps({**header, **saved.fields, "plan": plan_text(saved.record)})


def read_saved(text: str) -> Saved:
    from placer.simulator.plan_file import plan_from_dict

    try:
        document = json.loads(text)
        check_format(document, FORMAT, VERSION)
        return Saved(plan_from_dict(json.loads(document["plan"])), document["devices"], document)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"The plan inside this saved model cannot be read: {error}") from error
