"""The tuning of partitioning. Each value's comment gives its reason, or what it trades off.

Times and costs are in *typical ops*: the mean op time, weighted by time.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class PartitionConfig:
    slot: float = 2.5  # longer forgives a rough timetable, but lets two chains share a device unnoticed
    free_share: float = 0.75  # of a slot; below it a load costs nothing, so that a lone chain is not spread
    overlap_weight: float = 4.3  # of ops that would run at once on one device, against late tensors
    wait: float = 0.45  # a tensor that crosses also waits for the op that its reader's device is running
    traffic_weight: float = 0.012  # of a transfer that is not late: only a tie-break
    module_weight: float = 18.0  # inside a module, so that all the calls of a recurrent cell stay together
    temperature: float = 0.05  # low, since pairing has done most of the work
    passes: int = 4  # over each level, the last at temperature zero
    least_shrinking: float = 0.03  # a level that pairs fewer of its nodes is the coarsest
    # In a timetable's priorities, the weight of the path after an op against the path before it.
    tail_shares: tuple[float, ...] = (0.5, 0.05, 0.2)  # no one value suits all graphs
    packings: int = 2  # of each plan's order, to the end of the step and back
    share: float = 0.3  # of the budget, at most
    patience: int = 3  # refinements without progress
    min_progress: float = 1e-3  # a relative gain; annealing finds smaller ones sooner


PARTITION = PartitionConfig()
