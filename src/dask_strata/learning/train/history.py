"""The record of a fit, and what it says about which model to keep and when to stop.

The model is the one with the best validation score: the mean square of the probability that the
label did not get. A classifier's last weights, which have trained longest, win if they are close.

When the score has not improved for half as long as it improved, the learning rate is run down, and
the fit ends as converged. If the labels are noisy, the weights are shrunk meanwhile, so that they
lose the noise that they have learnt.
"""

import math
from dataclasses import dataclass, field
from typing import Any

from dask_strata.learning.nn.metrics import MetricCounts
from dask_strata.learning.nn.ordered import OrderedCounts

_PATIENT_RECORDS = 6
_PATIENT_STEPS = 100
#: Signs of noise at the best validation: how near the training loss was to its own, and the most
#: of a guess's loss that it saved.
_NEAR, _NOISY_SKILL = 0.6, 0.8
#: A few hundred errors cannot tell squared misses apart that differ by less.
_AS_GOOD = 1.05
#: Where the labels are clean, the best of many validations is best by the luck of so many rows.
_LUCKY_ROWS = 10


@dataclass
class History:
    """Plain JSON values, which a checkpoint stores.

    Attributes
    ----------
    loss, accuracy, rate, validation
        The latest known.
    sums
        Steps, loss and accuracy since the last record.
    best_miss, best_step, since_best
        The best validation's squared miss and step, and how many validations have come since.
    near_best
        Whether a classifier's latest validation was about as good.
    """

    records: list[dict[str, Any]] = field(default_factory=list)
    loss: float = 0.0
    accuracy: float = 0.0
    rate: float = 0.0
    validation: dict[str, float] | None = None
    sums: list[float] = field(default_factory=lambda: [0, 0.0, 0.0])
    best_miss: float | None = None
    best_step: int = 0
    since_best: int = 0
    near_best: bool = False

    @property
    def is_current(self) -> bool:
        """Whether the last record covers the last step."""
        return not self.sums[0]

    def add_steps(self, n_steps: int, loss: float, accuracy: float, rate: float) -> None:
        self.loss, self.accuracy, self.rate = loss, accuracy, rate
        self.sums = [s + n_steps * x for s, x in zip(self.sums, (1, loss, accuracy), strict=True)]

    def add_record(
        self, step: int, epoch: float, seconds: float, counts: MetricCounts | OrderedCounts | None
    ) -> bool:
        """Close a record, and return whether its validation is the best so far."""
        n_steps, loss, accuracy = self.sums
        self.sums = [0, 0.0, 0.0]
        record = {"step": step, "epoch": epoch, "seconds": seconds, "learning_rate": self.rate}
        record |= {"loss": loss / n_steps, "accuracy": accuracy / n_steps}
        self.records.append(record)
        if counts is None:
            return False
        self.validation = counts.metrics()
        record |= {f"validation_{name}": value for name, value in self.validation.items()}
        miss = counts.squared_miss()
        self.since_best += 1
        if self.best_miss is None or miss < self.best_miss * (1 - 1e-3) - 1e-6:
            self.best_miss, self.best_step, self.since_best = miss, step, 0
        # A regressor is calibrated by its best validation, so it must be that model.
        if isinstance(counts, MetricCounts):
            is_clean = self.validation["skill"] >= _NOISY_SKILL
            luck = _LUCKY_ROWS / counts.n_rows if is_clean else 0.0
            self.near_best = miss <= max(_AS_GOOD * self.best_miss, self.best_miss + luck)
        return self.since_best == 0

    def has_stalled(self) -> bool:
        """Say whether validation has gone without improving for half as long as it improved."""
        waited: int = self.records[-1]["step"] - self.best_step
        patience = max(_PATIENT_STEPS, self.best_step / 2)
        return self.since_best >= _PATIENT_RECORDS and waited >= patience

    def is_noisy(self) -> bool:
        """Say whether a classifier at its best missed much, and about as much in training."""
        best = next(record for record in self.records if record["step"] == self.best_step)
        is_near = best["loss"] > _NEAR * best.get("validation_log_loss", math.inf)
        return bool(is_near and best["validation_skill"] < _NOISY_SKILL)

    def prefers_latest(self) -> bool:
        """Say whether the latest weights should be the model: no validation speaks against them."""
        return self.since_best == 0 or self.near_best
