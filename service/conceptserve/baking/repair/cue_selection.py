"""Selecting what a repair removes: the concepts that the user names, or an audit's shortcuts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from conceptserve.analysis.audit.sample import AuditSample
from conceptserve.analysis.audit.shortcuts.cue import Cue
from conceptserve.analysis.audit.shortcuts.search import create_cues, find_shortcuts
from conceptserve.analysis.intervals import estimate_difference, estimate_proportion
from conceptserve.bundle.repairs import RepairedConcept
from conceptserve.bundle.storage import Bundle
from conceptserve.core.errors import OptionError, format_suggestions
from conceptserve.core.progress import Progress
from conceptserve.core.text import normalize_name

# Two backgrounds whose scores are this anticorrelated are the two sides of one cue.
_MAX_OPPOSITE_CORRELATION = -0.7


@dataclass(frozen=True)
class CueSelection:
    """The cues to remove, each with the classes that it stands for."""

    cues: Sequence[tuple[Cue, Sequence[int]]]
    """Only a multi-label model can have several classes for one cue."""
    concepts: tuple[RepairedConcept, ...]
    limits: Sequence[str] = ()
    """What the audit could not decide, as sentences."""


def find_concepts(bundle: Bundle, names: Sequence[str]) -> list[int]:
    """Return the index of each visible concept that has one of `names` as its name or id."""
    concepts, indices = bundle.manifest.concepts, []
    for name in names:
        key = normalize_name(name).casefold()
        matches = [
            index
            for index, concept in enumerate(concepts)
            if key in (concept.id, concept.name.casefold(), str(concept.key).casefold())
        ]
        if not matches:
            suggestions = format_suggestions(name, (concept.name for concept in concepts))
            raise OptionError(
                f"The bundle has no concept {name[:100]!r}.{suggestions} `inspect` lists them, "
                "and `teach` adds one."
            )
        indices += matches
    return list(dict.fromkeys(indices))


def get_cue_name(cue: Cue) -> str:
    if cue.concepts:
        return cue.concepts[0].name
    return f"the {cue.kind} {cue.position}" if cue.position else f"the {cue.kind}"


def select_cues(
    samples: Sequence[AuditSample], concepts: Sequence[int], progress: Progress
) -> CueSelection:
    """Return the cues of the concept indices `concepts`, or else the confirmed shortcuts."""
    bundle = samples[0].explainer.bundle
    if concepts:
        cues = [(cue, _find_labels(cue, samples)) for cue in create_cues(samples, concepts)]
        named = (bundle.manifest.concepts[index] for index in concepts)
        return CueSelection(cues, tuple(RepairedConcept(id=c.id, name=c.name) for c in named))

    search, selected, entries = find_shortcuts(samples, progress.stage), list[Cue](), []
    for _, cue in search.confirmed:
        if not any(_is_opposite(cue, other) for other in selected):
            selected.append(cue)
        entries += [
            RepairedConcept(id=c.id if c.id in bundle.concept_indices else None, name=c.name)
            for c in (*cue.concepts, *cue.opposite_concepts)
        ]
        entries += [] if cue.concepts else [RepairedConcept(id=None, name=get_cue_name(cue))]
    limits = [search.untested] if search.untested else []
    limits += [
        f"Not repaired, since it is only suspected: {finding.summary} To repair it, use --ignore."
        for finding, _ in search.suspects
    ]
    cues = [(cue, [cue.label]) for cue in selected]
    return CueSelection(cues, tuple(dict.fromkeys(entries)), limits)


def _is_opposite(first: Cue, second: Cue) -> bool:
    if first.sample is not second.sample or {first.kind, second.kind} != {"background"}:
        return False
    return bool(np.corrcoef(first.scores, second.scores)[0, 1] <= _MAX_OPPOSITE_CORRELATION)


def _find_labels(cue: Cue, samples: Sequence[AuditSample]) -> list[int]:
    """Return the classes whose logits must ignore `cue`, which the user named.

    For a multi-label model, these are the labels with excess errors where they disagree with the
    cue, or else the label that it is most typical of.
    """
    labels = []
    for sample in samples:
        if (label := sample.binary_label) is None:
            break
        is_error = sample.predicted != sample.labels
        disagrees = cue.is_present != (sample.labels == label)
        rates = [
            estimate_proportion(is_error[rows].sum(), rows.sum(), len(samples))
            for rows in (disagrees, ~disagrees)
        ]
        labels += [label] if estimate_difference(*rates).low > 0 else []
    return labels or [cue.label]
