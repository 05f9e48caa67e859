"""Where a learner's time goes."""

import time

STAGES = ("problems", "inference", "simulation", "learning")


class Stopwatch:
    def __init__(self) -> None:
        self.seconds = dict.fromkeys(STAGES, 0.0)
        self._last = time.perf_counter()

    def charge(self, stage: str) -> None:
        """Count the time since the last call as the stage's."""
        now = time.perf_counter()
        self.seconds[stage] += now - self._last
        self._last = now
