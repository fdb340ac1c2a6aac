"""Early stopping: which checkpoint scored best, and whether patience has run out."""

import math
from dataclasses import dataclass


@dataclass
class Selection:
    best_step: int | None = None
    best_score: float | None = None
    misses: int = 0
    """Scores since the best."""
    exhausted: bool = False

    def observe(self, step: int, score: float, patience: int | None) -> None:
        if math.isfinite(score) and (self.best_score is None or score > self.best_score):
            self.best_step, self.best_score, self.misses = step, score, 0
        else:
            self.misses += 1
        self.exhausted = patience is not None and self.misses >= patience
