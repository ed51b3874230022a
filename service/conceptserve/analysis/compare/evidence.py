"""Why a prediction changed: each concept's contribution to the same margin in both models."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from conceptserve.analysis.audit import removal
from conceptserve.analysis.audit.findings import Evidence
from conceptserve.analysis.audit.sample import AuditSample
from conceptserve.analysis.compare.matching import ConceptMatches
from conceptserve.analysis.compare.pairing import PairedPredictions, find_class
from conceptserve.core.arrays import Array
from conceptserve.core.records import Record
from conceptserve.explain.explainer import ExplanationTrace
from conceptserve.explain.summary import select_reasons
from conceptserve.methods.concept import Concept

_MAX_CONCEPTS = 5
_MIN_CONTRIBUTION_CHANGE = 0.05


class ConceptChange(Record):
    """A concept's mean contribution to the true class's margin over the wrong prediction."""

    name: str
    unnamed: bool
    old_id: str | None
    new_id: str | None
    before: float | None
    after: float | None
    """None, like the id, if the bundle has no such concept."""
    change: float


class ChangedImages(Record):
    """The broken or the fixed images of a group."""

    files: tuple[str, ...]
    """All of them, with the largest change of margin first."""
    wrong_predictions: dict[str, int]
    """How many of them the failing model assigns to each class, the most frequent first."""
    explained_images: int = 0
    """The number of `files` that the remaining fields are computed from."""
    concepts: tuple[ConceptChange, ...] = ()
    margin: tuple[float, float] | None = None
    """The mean margin before and after. What `concepts` omit is other concepts, or unexplained."""
    evidence: tuple[Evidence, ...] = ()


class ImageChange(NamedTuple):
    contributions: Array | None
    """(2, aligned concepts), before and after. None if a model lacks the wrong class."""
    margins: Array
    evidence: Evidence


class ChangeExplainer:
    """Explains the rows of `predictions` on which the two models disagree."""

    def __init__(self, predictions: PairedPredictions, matches: ConceptMatches) -> None:
        self._predictions = predictions
        self._concepts = matches.old.manifest.concepts, matches.new.manifest.concepts
        pairs = matches.list_index_pairs()
        old_only, new_only = (
            sorted(set(range(len(concepts))) - {pair[side] for pair in pairs})
            for side, concepts in enumerate(self._concepts)
        )
        columns = [*pairs, *((i, -1) for i in old_only), *((-1, i) for i in new_only)]
        # Shape (2, aligned concepts): a concept's index in the old and the new bundle, or -1.
        self._indices = np.array(columns).T

    def explain_row(self, row: int) -> ImageChange:
        """Run both models on the image of `row`, and draw the concept that moved most."""
        sides, is_broken = self._predictions.resolve_row(row), bool(self._predictions.before[row])
        failing, failing_image = self._get_failure(row)
        wrong_class = int(failing.predicted[failing_image])
        traces, contributions, margins, is_seen = [], [], [], []
        is_comparable = True
        for (sample, image), indices in zip(sides, self._indices, strict=True):
            versus = None
            if sample.binary_label is None:
                versus = find_class(failing.explainer.spec, wrong_class, sample.explainer.spec)
                if versus in (None, sample.labels[image]):
                    versus, is_comparable = int(sample.contrast_classes[image]), False
            trace, values, margin = _trace_margin(sample, image, versus)
            traces.append(trace)
            margins.append(margin)
            contributions.append(np.where(indices < 0, 0, values[indices]))
            is_seen.append((indices >= 0) & sample.is_seen[image, indices])
        tense = "now" if is_broken else "was"
        caption = {
            None: f"{tense} taken for {failing.get_class_name(wrong_class)}",
            "false_negative": f"{failing.get_finding_label(wrong_class)} {tense} missed",
            "false_positive": f"{tense} given {failing.get_finding_label(wrong_class)}",
        }[failing.get_error_type(wrong_class)]
        moves = (contributions[1] - contributions[0]) * (-1 if is_broken else 1)
        moves *= is_comparable & (is_seen[0] | is_seen[1])
        trace, mask = traces[1], None
        if reasons := select_reasons(moves.tolist(), abs(margins[1] - margins[0])):
            side = int(is_seen[1][column := reasons[0]])
            trace = traces[side]
            mask = removal.compute_removal_mask(trace, int(self._indices[side, column]))
            caption += f". Outlined: {self._get_name(column)}"
        jpeg = removal.render_evidence([trace.pixels], mask)
        evidence = Evidence(file=str(failing.files[failing_image]), caption=caption, jpeg=jpeg)
        stacked = np.array(contributions) if is_comparable else None
        return ImageChange(stacked, np.array(margins), evidence)

    def summarize_changes(
        self, rows: Sequence[int], changes: Sequence[ImageChange]
    ) -> ChangedImages:
        """Average the `changes` of some of `rows`, and select the concepts that moved most."""
        failures = list(map(self._get_failure, rows))
        errors = Counter(sample.get_class_name(int(sample.predicted[i])) for sample, i in failures)
        images = ChangedImages(
            files=tuple(str(sample.files[image]) for sample, image in failures),
            wrong_predictions=dict(errors.most_common()),
            evidence=tuple(change.evidence for change in changes),
        )
        comparable = [(c.contributions, c.margins) for c in changes if c.contributions is not None]
        if not comparable:
            return images
        means, margins = (np.mean(arrays, axis=0) for arrays in zip(*comparable, strict=True))
        sizes = np.abs(means[1] - means[0])
        top = np.argsort(-sizes, kind="stable")[:_MAX_CONCEPTS].tolist()
        # Concepts that moved with the margin caused the change, so they come first.
        top.sort(key=((means[0] - means[1]) * np.sign(margins[1] - margins[0])).__getitem__)
        concepts = tuple(
            self._build_concept_change(column, means[:, column].tolist())
            for column in top
            if sizes[column] >= _MIN_CONTRIBUTION_CHANGE
        )
        margin = tuple(round(value, 4) for value in margins.tolist())
        fields = {"explained_images": len(comparable), "concepts": concepts, "margin": margin}
        return images.model_copy(update=fields)

    def _get_failure(self, row: int) -> tuple[AuditSample, int]:
        """Return the sample of the model that is wrong in `row`, and the image's index in it."""
        return self._predictions.resolve_row(row)[int(self._predictions.before[row])]

    def _get_concepts(self, column: int) -> list[Concept | None]:
        indices = zip(self._concepts, self._indices[:, column], strict=True)
        return [concepts[index] if index >= 0 else None for concepts, index in indices]

    def _get_name(self, column: int) -> str:
        """Return the new bundle's name for a concept, unless only the old bundle has one."""
        concepts = filter(None, reversed(self._get_concepts(column)))
        return min(concepts, key=lambda concept: concept.unnamed).name

    def _build_concept_change(self, column: int, means: list[float]) -> ConceptChange:
        old, new = self._get_concepts(column)
        return ConceptChange(
            name=self._get_name(column),
            unnamed=all(concept.unnamed for concept in (old, new) if concept),
            old_id=old.id if old else None,
            new_id=new.id if new else None,
            before=round(means[0], 4) if old else None,
            after=round(means[1], 4) if new else None,
            change=round(means[1] - means[0], 4),
        )


def _trace_margin(
    sample: AuditSample, image: int, versus: int | None
) -> tuple[ExplanationTrace, Array, float]:
    """Return a trace, and the contributions to the margin of the true class over `versus`.

    The last item is that margin. A multi-label sample has no `versus`.
    """
    label = int(sample.labels[image])
    target = label if sample.binary_label is None else sample.binary_label
    options = {"target": target, "versus": versus, "concepts": 1}
    (trace,) = sample.explainer.trace_images([sample.files[image]], **options)
    _, contributions = trace.scorer.attribute(trace.detections, trace.gradients[None])
    sign = 1 if target == label else -1
    margin = trace.logits[target] - (0 if versus is None else trace.logits[versus])
    return trace, sign * np.asarray(contributions[0], float), sign * float(margin)
