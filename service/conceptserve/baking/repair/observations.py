"""Running the model for a repair: once on each image, and on the intervention's edited pairs.

Only the last layer changes, so its recorded input gives the logits of any candidate repair.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from conceptserve.analysis.audit.sample import AuditSample, collect_samples, sample_indices
from conceptserve.analysis.audit.shortcuts.cue import Cue
from conceptserve.baking.repair import cue_selection
from conceptserve.baking.repair.cue_selection import CueSelection
from conceptserve.baking.repair.last_layer import LayerInputEngine
from conceptserve.core.arrays import Array
from conceptserve.core.progress import Progress
from conceptserve.engines.base import ModelOutputs
from conceptserve.explain.explainer import Explainer
from conceptserve.methods.grids import flatten_grid

# A pair costs up to three forward passes.
_PAIRS_PER_IMAGE = 0.125
_MIN_PAIRS, _MAX_PAIRS, _MAX_TEST_PAIRS = 48, 400, 48
# A mark's direction in the layer comes mostly from its pairs, since few images have it.
_MIN_MARK_PAIRS = 96
_CERTAINTY_SLOPE = 3

type ClassFiles = dict[int, list[Path]]


class LayerOutputs(NamedTuple):
    """The model's outputs for some images. The leading axes of all arrays are the same."""

    layer_inputs: Array
    logits: Array
    pooled_features: Array
    """The mean of the explained layer."""


@dataclass(frozen=True)
class CueObservation:
    """One cue in one sample, which is one label's for a multi-label model."""

    sample: AuditSample
    label: int
    """The class that the cue stands for."""
    name: str
    certainty: Array
    """(images,): from 0 to 1, and above 0.5 where the cue is present."""
    pair_images: Array
    """(pairs,): the indices of the images that were edited."""
    pair_outputs: LayerOutputs
    """(pairs, 2, ...): with the cue, and in the control."""


@dataclass(frozen=True)
class Observations:
    """What a repair is fitted or measured on."""

    samples: Sequence[AuditSample]
    outputs: LayerOutputs
    selection: CueSelection
    cues: Sequence[CueObservation]
    """One for each of `selection.cues`, and each label that it applies to."""
    skipped: Sequence[dict[str, str]]

    def count_shared_images(self, other: "Observations") -> int:
        """Return how many images of `other` are also in these, under any file name."""
        rows = {row.tobytes() for row in self.outputs.layer_inputs}
        return sum(row.tobytes() in rows for row in other.outputs.layer_inputs)


def compute_certainty(cue: Cue) -> Array:
    """Map the scores of `cue`, which are positive where it is present, to the range 0 to 1."""
    return np.asarray(expit(_CERTAINTY_SLOPE * cue.scores / (cue.scores.std() + 1e-9)))


class Observer:
    """Runs an explainer whose engine is a `LayerInputEngine`."""

    def __init__(self, explainer: Explainer, progress: Progress) -> None:
        assert isinstance(explainer.engine, LayerInputEngine)
        self._explainer, self._engine, self._progress = explainer, explainer.engine, progress

    def observe_images(self, classes: ClassFiles, concepts: Sequence[int]) -> Observations:
        """Observe the cues of the concept indices `concepts`, or else the confirmed shortcuts."""
        samples, outputs, skipped = self._run_images(classes)
        selection = cue_selection.select_cues(samples, concepts, self._progress)
        has_mark = any(cue.kind == "mark" for cue, _ in selection.cues)
        min_count = _MIN_MARK_PAIRS if has_mark else _MIN_PAIRS
        pair_count = np.clip(_PAIRS_PER_IMAGE * len(outputs.logits), min_count, _MAX_PAIRS)
        cues = self._observe_cues(samples, selection, int(pair_count))
        return Observations(samples, outputs, selection, cues, skipped)

    def observe_test_images(self, classes: ClassFiles, selection: CueSelection) -> Observations:
        """Observe the cues of `selection` in other images."""
        samples, outputs, skipped = self._run_images(classes)
        cues = [(cue.apply_to(samples[0]), labels) for cue, labels in selection.cues]
        selection = replace(selection, cues=cues)
        observed = self._observe_cues(samples, selection, _MAX_TEST_PAIRS)
        return Observations(samples, outputs, selection, observed, skipped)

    def _run_images(
        self, classes: ClassFiles
    ) -> tuple[list[AuditSample], LayerOutputs, list[dict[str, str]]]:
        rows_by_file: dict[Path, tuple[Array, ...]] = {}

        def record_batch(files: list[Path], outputs: ModelOutputs) -> None:
            rows = zip(*self._read_outputs(outputs), strict=True)
            rows_by_file.update(zip(files, rows, strict=True))

        stage = self._progress.stage
        samples, _, skipped = collect_samples(self._explainer, classes, stage, record_batch)
        columns = zip(*(rows_by_file[file] for file in samples[0].files), strict=True)
        return samples, LayerOutputs(*map(np.array, columns)), skipped

    def _observe_cues(
        self, samples: Sequence[AuditSample], selection: CueSelection, pair_count: int
    ) -> list[CueObservation]:
        observed = []
        for cue, labels in selection.cues:
            images = sample_indices(range(len(cue.scores)), pair_count)
            name, outputs = cue_selection.get_cue_name(cue), self._run_pairs(cue, images)
            observed += [
                CueObservation(sample, label, name, compute_certainty(cue), images, outputs)
                for sample in samples
                for label in labels
                if sample.binary_label in (None, label)
            ]
        return observed

    def _run_pairs(self, cue: Cue, images: Array) -> LayerOutputs:
        def run_batch(batch: list[int]) -> LayerOutputs:
            pixels = np.stack([side for image in batch for side in cue.intervene(image)[:2]])
            return self._read_outputs(self._engine.run(pixels))

        advance, batches = self._progress.stage("Editing the photos", len(images)), []
        for outputs in self._explainer.batcher.map(run_batch, images.tolist()):
            batches.append(outputs)
            advance(len(outputs.logits) // 2)
        columns = (np.concatenate(column) for column in zip(*batches, strict=True))
        return LayerOutputs(*(column.reshape(len(images), 2, -1) for column in columns))

    def _read_outputs(self, outputs: ModelOutputs) -> LayerOutputs:
        pooled = flatten_grid(outputs.features).mean(axis=1)
        return LayerOutputs(
            self._engine.get_layer_inputs(outputs), np.array(outputs.logits), pooled
        )
