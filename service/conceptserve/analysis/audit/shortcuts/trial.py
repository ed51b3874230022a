"""Testing a cue by intervention, on more images for as long as it may matter."""

import logging
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from conceptserve.analysis import intervals
from conceptserve.analysis.audit.sample import sample_indices
from conceptserve.analysis.audit.shortcuts.cue import Cue
from conceptserve.core.arrays import Array

log = logging.getLogger(__name__)


class Strata[T](NamedTuple):
    """A value for each group of images that a cue is tested on."""

    dragged: T
    """Images of other classes that have the cue, and are predicted as its class."""
    leaning: T
    """Images of its class that have the cue, and are predicted correctly."""
    others: T
    """Any images of other classes."""


# Each round's sample sizes, and the `Trial.importance` that is needed to pass it.
_ROUNDS = (Strata(3, 1, 4), 0.3), (Strata(8, 3, 10), 0.6), (Strata(16, 8, 32), 1.0)
_MIN_PAIRS = 6
_MIN_OBSERVED_CARRIERS = 20
_MIN_UNNAMED_IMPORTANCE = 2
# The least `estimate_decided`, `relative_shift` or `moved` of a `Trial` that matters.
_MIN_MARK_DECIDED, _MIN_MARK_SHIFT, _MIN_MARK_MOVED = 0.02, 0.2, 0.04
# Any model follows a background a little. On Waterbirds, one trained on balanced groups has a shift
# of up to 0.21. A biased one has 0.33 or more, even with the large margins of its training images.
_MIN_BACKGROUND_DECIDED, _MIN_BACKGROUND_SHIFT = 0.05, 0.27


@dataclass(frozen=True)
class Trial:
    """The result of intervening on samples of `populations`, which hold image indices."""

    cue: Cue
    populations: Strata[Array]
    margins: dict[int, Array]
    """For each tested image, the margin of the cue's class with the cue and in the control."""

    def get_margins(self, images: Array) -> Array:
        """Return the (tested, 2) margins of the first of `images`, as far as they were tested."""
        rows = [self.margins.get(image) for image in images.tolist()]
        count = next((index for index, row in enumerate(rows) if row is None), len(rows))
        return np.array(rows[:count]).reshape(-1, 2)

    def count_flips(self, images: Array) -> Array:
        """Return 1 for each tested image that the cue moves into its class, and -1 if out of it."""
        is_predicted = (self.get_margins(images) > 0).astype(int)
        return np.asarray(is_predicted[:, 0] - is_predicted[:, 1])

    def estimate_decided(self, images: Array) -> float:
        """Estimate the fraction of all audited images that are among `images` and need the cue."""
        flips = self.count_flips(images)
        return len(images) / len(self.cue.scores) * float(flips.sum()) / max(len(flips), 1)

    @property
    def shifts(self) -> Array:
        """The paired change of the margin in each tested image, in logits."""
        return np.array([with_cue - control for with_cue, control in self.margins.values()])

    @property
    def moved(self) -> float:
        """The fraction of other classes' images that the cue would move into its class.

        Applying every shift to every margin is less noisy than counting the flips.
        """
        with_cue, control = self.get_margins(self.populations.others).T
        if not len(control):
            return 0
        shifted = control[:, None] + (with_cue - control)
        return float((shifted > 0).mean() - (control > 0).mean())

    @property
    def relative_shift(self) -> float:
        """The mean shift in other classes' images, relative to the margin by which they win."""
        with_cue, control = self.get_margins(self.populations.others).T
        return float((with_cue - control).sum() / (abs(control).sum() + 1e-6))

    @property
    def importance(self) -> float:
        """The size of the effect, relative to the least that makes a shortcut."""
        decided = self.estimate_decided(self.populations.dragged)
        if self.cue.kind == "background":
            potential = self.relative_shift / _MIN_BACKGROUND_SHIFT
            return max(decided / _MIN_BACKGROUND_DECIDED, potential)
        # Pasting a piece of any object moves predictions, so a doubtful mark must cause errors.
        if self.cue.grounds == "spread":
            return decided / _MIN_MARK_DECIDED
        decided += self.estimate_decided(self.populations.leaning)
        potential = max(self.moved / _MIN_MARK_MOVED, self.relative_shift / _MIN_MARK_SHIFT)
        return max(decided / _MIN_MARK_DECIDED, potential)

    @property
    def may_be_object(self) -> bool:
        """Whether the evidence is too weak to tell the cue from the object."""
        is_unnamed_background = self.cue.kind == "background" and self.cue.grounds == "spread"
        is_weak = is_unnamed_background and self.importance < _MIN_UNNAMED_IMPORTANCE
        return is_weak or self.cue.grounds == "none"

    @property
    def is_harmless_as_observed(self) -> bool:
        """Whether many other classes' images have the cue, and it causes hardly any errors."""
        carrier_count = self.cue.is_present[self.populations.others].sum()
        decided = self.estimate_decided(self.populations.dragged)
        return bool(carrier_count >= _MIN_OBSERVED_CARRIERS and decided < _MIN_MARK_DECIDED)

    def compute_sample_ratio(self, test_count: int) -> float:
        """Return the pairs that a significant mean shift needs, as a multiple of those tested."""
        shifts = self.shifts
        if len(shifts) < _MIN_PAIRS or shifts.mean() <= 0:
            return 2 * _MIN_PAIRS / min(len(shifts), _MIN_PAIRS)
        critical = stdtrit(len(shifts) - 1, 1 - intervals.ALPHA / test_count)
        return float((critical * shifts.std(ddof=1) / shifts.mean()) ** 2 / len(shifts))


def run_trial(cues: list[Cue]) -> Trial | None:
    """Test the best of `cues`, which are alternative edits. Return None if it does not matter."""
    if (trial := select_trial(cues)) is None:
        return None
    for sizes, min_importance in _ROUNDS:
        trial = _extend_trial(trial, sizes)
        cue, names = trial.cue, [concept.name for concept in trial.cue.concepts]
        figures = len(trial.margins), trial.shifts.mean(), trial.moved, trial.importance
        message = "Class %d, %s %s (%s): %d pairs, shift %.2f, moved %.3f, importance %.2f"
        log.debug(message, cue.label, cue.kind, names, cue.grounds, *figures)
        # A few pairs cannot show a rare flip, and these cues are seldom proposed in vain.
        is_exempt = cue.grounds in ("overlay", "widespread") and min_importance < 1
        if trial.shifts.mean() <= 0 or (trial.importance < min_importance and not is_exempt):
            return None
    return trial


def select_trial(cues: list[Cue]) -> Trial | None:
    """Run the first round on each of `cues`, and return that with the largest mean shift."""
    trials = [_extend_trial(_start_trial(cue), _ROUNDS[0][0]) for cue in cues]
    return max((t for t in trials if t.margins), key=lambda t: t.shifts.mean(), default=None)


def _start_trial(cue: Cue) -> Trial:
    is_target = cue.sample.labels == cue.label
    is_affected = cue.is_present & (cue.sample.predicted == cue.label)
    masks = is_affected & ~is_target, is_affected & is_target, ~is_target
    # One order for all classes lets them share the subjects' masks.
    order = sample_indices(range(len(is_target)), len(is_target))
    return Trial(cue, Strata(*(order[mask[order]] for mask in masks)), {})


def _extend_trial(trial: Trial, sizes: Strata[int]) -> Trial:
    groups = [images[:size] for images, size in zip(trial.populations, sizes, strict=True)]
    images = np.setdiff1d(np.concatenate(groups), np.array(list(trial.margins), int))
    measured = zip(images.tolist(), trial.cue.measure_margins(images), strict=True)
    return Trial(trial.cue, trial.populations, trial.margins | dict(measured))
