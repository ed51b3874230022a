"""Marks and tints as cues, and their interventions.

An image that has the cue loses it, and one that lacks it gets it from a donor image.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from conceptserve.analysis.audit import removal
from conceptserve.analysis.audit.shortcuts.cue import Cue, EditedPair
from conceptserve.core.arrays import Array, Pixels


@dataclass(frozen=True, eq=False)
class MarkCue(Cue):
    kind = "mark"

    donors: Sequence[Pixels]
    locate: Callable[[Pixels], Array]
    """Returns the (height, width) mask of the mark in an image that has it."""

    def intervene(self, image: int) -> EditedPair:
        window = self.sample.load_window(image)
        if self.is_present[image]:
            mask = self.locate(window)
            # Covering the same shape elsewhere controls for the damage that covering does.
            damaged = removal.fill_region(window, removal.shift_randomly(mask, image))
            with_cue = removal.paste_region(damaged, window, mask)
            return EditedPair(with_cue, removal.fill_region(window, mask), mask)
        marked, erased, mask = self._donor_versions[image % len(self.donors)]
        edited = [removal.paste_region(window, donor, mask) for donor in (marked, erased)]
        return EditedPair(edited[0], edited[1], mask)

    @cached_property
    def _donor_versions(self) -> list[tuple[Pixels, Pixels, Array]]:
        """Each donor with the mark and without it, and the mark's mask."""
        masks = zip(self.donors, map(self.locate, self.donors), strict=True)
        return [(donor, removal.fill_region(donor, mask), mask) for donor, mask in masks]


@dataclass(frozen=True, eq=False)
class TintCue(Cue):
    kind = "tint"

    donors: Sequence[Pixels]

    def intervene(self, image: int) -> EditedPair:
        window = self.sample.load_window(image)
        if self.is_present[image]:
            return EditedPair(window, removal.normalize_colors(window))
        donor = self.donors[image % len(self.donors)]
        return EditedPair(removal.transfer_colors(window, donor), window)
