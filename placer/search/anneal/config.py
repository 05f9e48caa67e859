"""The tuning of annealing. Each value's comment gives its reason, or what it trades off.

Kernels compile in `WINDOW` and `LOADS`, so those are named tuples and `simulator/jit.py` lists this file.
"""

from dataclasses import dataclass
from typing import NamedTuple

from placer.simulator.lanes import LANES


@dataclass(frozen=True)
class BudgetConfig:
    """How the steps of a search share its budget."""

    chains_share: float = 0.9  # of what the rollouts leave; the last pass only has to descend
    pipeline_chains_share: float = 0.3  # less, as a pipeline's last pass scores some 50 times as fast
    last_pass_until: float = 0.99  # leaves a little for tidying
    tidying_rounds: int = 8  # one merge can make another harmless
    small_ops: int = 64  # up to here a graph is one window, and CP-SAT has a chance
    small_annealing_share: float = 0.3  # `auto` anneals a small graph first, to give CP-SAT a good plan
    small_solver_share: float = 0.4  # leaves time for the learner, in case no proof comes
    large_ops: int = 20_000  # above this, one search keeps every core busy, and has few rounds to spare


@dataclass(frozen=True)
class StartsConfig:
    groups_per_device: tuple[int, ...] = (4, 32)  # one coarse projection and one fine one
    projection_tries: int = 8  # groupings are random, and each try costs an evaluation
    # A split's activations are unknown until it is simulated, so some splits leave memory for them.
    memory_fills: tuple[float, ...] = (1, 0.97, 0.93, 0.85, 0.75, 0.6, 0.4)
    pipeline_tries: int = 200  # random splits to try before giving up on the pins
    restart_doublings: int = 3  # a restart uses 1 to 2**3 groups a device, large enough to escape
    restart_projection_share: float = 0.3  # a projection stays near the plan; scattering goes further
    scatter_tries: int = 4  # more tries give a better restart, but a less different one
    scattered_groups: tuple[int, int] = (2, 6)  # a half-open range; more would lose too much of the plan


@dataclass(frozen=True)
class LayoutsConfig:
    min_calls: int = 4  # of a module; generation calls each one twice, which connected groups handle
    min_repeated_work: float = 0.25  # the share of the work in such modules
    least_gap: float = 1.15  # over the lower bound; a layout is too coarse to beat a plan that is nearer
    min_evals: int = 5000  # fewer are better spent on rollouts
    share: float = 0.3  # of the budget, at most
    patience: int = 5  # runs without progress
    min_progress: float = 3e-3  # a relative gain; annealing single calls finds smaller ones sooner
    rounds: int = 60  # of a run: a longer one rarely leaves its basin, so more runs do better
    batches_per_round: int = 2  # few, since a layout's order soon stops suiting it
    batch: int = 4 * LANES - 1  # there are few distinct moves
    strides: tuple[int, ...] = (1, 1, 1, 2, 2, 3, 4, 6)  # above one, devices take a module's calls in turn
    first_temperatures: tuple[float, float] = (0.01, 0.2)  # each run draws one, as none suits all graphs


@dataclass(frozen=True)
class MultiStartConfig:
    """Times are fractions of the budget that the chains have."""

    # (time, chains left): early on, which start is best is unknown; later, one chain needs all the time.
    survivors: tuple[tuple[float, int], ...] = ((0.08, 3), (0.18, 2), (0.3, 1))
    start_ops: int = 100_000  # the chains' ops in all: a large graph has no time to try many starts
    catch_up_rounds: int = 3  # a chain is hopeless if this many rounds at its pace would leave it ...
    catch_up_margin: float = 0.03  # ... this far behind the leader; higher values keep slow starters
    first_exchange: float = 0.4  # until then, parallel searches explore different coarse layouts
    exchange_interval: float = 0.1  # shorter wastes less on the worse plan, but makes the two alike
    patience: int = 12  # rounds without progress before a restart, which loses the chain's fine tuning
    min_progress: float = 3e-4  # a relative gain; smaller ones must not keep a stuck chain alive


@dataclass(frozen=True)
class MovesConfig:
    # Temperatures are fractions of a group's time, so that they suit groups of any size.
    first_temperature: float = 0.05
    last_temperature: float = 0.003
    tie_break: float = 0.3  # most moves keep the step time; the ops' mean finish shows which make room
    batch: int = 8 * LANES - 1  # fills the simulator's lanes, with one left for the unchanged plan
    combinations: int = 2 * LANES  # sets of good moves to try together, at a quarter of a batch's cost
    batches_per_round: int = 6  # spreads the cost of grouping, but the groups age as the plan changes
    min_rounds: int = 12  # so that even a small budget of evaluations goes from coarse to fine
    groupings: int = 4  # in a round, so that one batch mixes sizes of groups
    first_level: float = 0.3  # the likeliest level at first, from 0 (one group) to 1 (single units)
    level_pull: float = 4.0  # higher keeps closer to the likeliest level
    cut_penalty: float = 1.5  # on edges that the plan cuts, so that most groups lie on one device
    neighbour_share: float = 0.5  # moves to a neighbour's device shift a cut; the others open a new one
    swap_share: float = 0.4  # a swap keeps the loads level, where a single move would not
    last_pass_swap_share: float = 0.3  # the same trade, for single units
    roomy_share: float = 0.8  # while no device has been fuller, scoring skips memory and is twice as fast


@dataclass(frozen=True)
class OperatorsConfig:
    # Of time, for moves, reordering, rescheduling and sweeps, so that each can show when it pays again.
    min_shares: tuple[float, ...] = (0.2, 0.04, 0.03, 0.02)
    large_min_shares: tuple[float, ...] = (0.1, 0.15, 0.01, 0.02)  # there, new orders pay seldom but well
    reorder_cost: float = 2  # in list schedules
    decay: float = 0.9  # of past gains, each round: lower adapts sooner, but is noisier
    decay_ops: int = 5000  # a larger graph has fewer rounds, so each forgets that much more
    round_cost: float = 14  # a round of moves takes about as long as this many list schedules
    batch_cost: float = 2  # the same for the last pass's round, which is one batch
    schedule_overhead_ops: int = 300  # a list schedule's fixed cost, counted in ops
    rank_noise: float = 0.3  # at most; log-normal, on op times: more gives newer orders, but worse ones
    tail_shares: tuple[float, ...] = (0.02, 0.1, 0.5, 1.0, 1.0)  # of the path after an op, in its priority
    reorder_range: int = 8  # longest stretch over shortest; the passes of a step suit different priorities
    stretch_range: int = 500  # longest over shortest to reschedule; a tiny stretch would not repay its cost


class WindowConfig(NamedTuple):
    ops: int = 48  # a wider window sees further, but each move costs more
    moves: int = 600  # few, since later sweeps come back
    temperature: float = 0.04  # of the mean op time; low, since the plan is good already
    stretch_windows: int = 1000  # one thread's part of a sweep: each also costs a pass over the graph
    stretches: int = 4  # bounds one sweep's time on a huge graph
    whole_moves: int = 20_000  # a small graph is one window, so it can afford more moves ...
    whole_temperature: float = 0.2  # ... and a hotter start
    temperature_spread: int = 3  # each sweep draws within this factor, as no one value suits all graphs
    cooling: int = 10  # first over last temperature: more ends lower, but freezes sooner
    tie_break: float = 0.2  # weighs the devices' mean path, which tells equal longest paths apart
    # The mix of moves. The remainder send an op to a random device.
    swap_share: float = 0.3  # keeps the loads level
    swap_reach: int = 12  # positions apart, at most, so that the two ops run at about the same time
    swap_rest_share: float = 0.03  # two devices trade all later ops: a large jump, so a rare one
    neighbour_share: float = 0.25  # saves a transfer
    shift_share: float = 0.15  # changes only the order
    drag: float = 0.25  # the chance to take one more neighbour along, since a lone op adds transfers


class LoadsConfig(NamedTuple):
    """A pipeline's last pass. Each cycle draws from the ranges, as no one value suits all graphs."""

    population: int = 6  # at first; more plans explore more, but each gets fewer cycles
    fresh_share: float = 0.15  # of cycles, at first, start from a new split, for variety
    temperatures: tuple[float, float] = (1e-3, 3e-2)  # fractions of the target load
    traffic_weights: tuple[float, float] = (0.03, 0.3)  # higher removes transfers, at the cost of balance
    max_target_gain: float = 0.03  # a target far below the best plan would count every device as over it
    moves_per_group: int = 100  # more anneals each level better, but leaves fewer cycles
    max_moves: int = 300_000  # a kernel call cannot be interrupted
    level_ratio: int = 3  # each level has this many times the groups of the last ...
    level_cooling: float = 2.5  # ... and is cooler by about as much, since its groups are smaller
    cooling: int = 10  # first over last temperature, within a level
    overflow_weight: float = 4.0  # lower lets a chain cross plans that overflow, but it may stay there
    room_recovery: float = 0.02  # each cycle, so that one overflow does not shrink a device for good
    random_device_share: float = 0.15  # moves to a neighbour's device alone would never fill an empty one


BUDGET, STARTS, MULTI_START, MOVES = BudgetConfig(), StartsConfig(), MultiStartConfig(), MovesConfig()
OPERATORS, WINDOW, LOADS, LAYOUTS = OperatorsConfig(), WindowConfig(), LoadsConfig(), LayoutsConfig()
