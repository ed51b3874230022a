"""Finding images whose label is probably wrong.

The audited model only nominates and ranks them. A label is doubted only if the labeller, which is
independent of that model, contradicts it: by the labels of similar images, or by the class names.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from conceptserve.analysis.audit import removal
from conceptserve.analysis.audit.findings import AuditFinding, Evidence
from conceptserve.analysis.audit.label_references import (
    References,
    Selection,
    embed_references,
    select_images,
)
from conceptserve.analysis.audit.sample import AuditSample
from conceptserve.core.arrays import Array, Pixels
from conceptserve.core.errors import ModelError
from conceptserve.core.progress import QuietProgress, StageCallback
from conceptserve.methods import label_noise
from conceptserve.sources.labeller.model import Labeller

MIN_IMAGES = 10
"""The scales of the evidence are fitted to the audited images, which needs this many."""
# At these thresholds, about 80% of the list is right on difficult training sets with 5% of flipped
# labels: dog breeds, and Waterbirds. With two classes, the fitted probabilities are too low.
_MIN_PROBABILITY, _MIN_BINARY_PROBABILITY = 0.25, 0.15
_MIN_EVIDENCE = np.log(2)
_MAX_EVIDENCE_IMAGES = 60
_NEIGHBOR_COUNT, _DISPLAYED_NEIGHBOR_COUNT = 5, 2
_ADVICE = "Check the doubted labels by eye, and correct them before you judge the model on them."


class LabelCheck(NamedTuple):
    findings: list[AuditFinding]
    """The most probable first."""
    doubted: list[set[int]]
    """For each sample, the indices of the images in `findings`."""
    untested: str | None = None
    """Why some or all labels were not tested, as a sentence."""


class _LabelError(NamedTuple):
    probability: float
    sample_index: int
    image: int
    alternative: int
    votes: int
    """How many of the _NEIGHBOR_COUNT most similar images have the class `alternative`."""
    neighbors: list[int]
    """The rows in `References` of the most similar images of the class `alternative`."""


def check_labels(
    samples: Sequence[AuditSample], stage: StageCallback, use_labeller: bool = True
) -> LabelCheck:
    """List the likely wrong labels. Each label of a multi-label image is tested separately."""
    doubted: list[set[int]] = [set() for _ in samples]
    if cause := _get_untested_cause(samples, use_labeller):
        return LabelCheck([], doubted, cause)
    explainer, selection = samples[0].explainer, select_images(samples)
    runtime = explainer.inference.to_runtime(explainer.batcher.concurrency)
    try:
        labeller = Labeller.open(explainer.bundle.recipe.labeller.model, runtime, QuietProgress())
        references = embed_references(labeller, samples[0], selection.images, stage)
        label_errors, uninformative = _flag_labels(samples, selection, references, labeller)
    except ModelError as error:
        return LabelCheck([], doubted, str(error).replace("\n", " "))

    def load_reference(row: int) -> Pixels:
        if references.gallery and row >= (count := len(selection.images)):
            return references.gallery.preprocess_thumbnail(references.gallery_rows[row - count])[0]
        return samples[0].load_window(selection.images[row])

    findings = []
    for rank, label_error in enumerate(sorted(label_errors, key=lambda item: -item.probability)):
        sample, windows = samples[label_error.sample_index], []
        doubted[label_error.sample_index].add(label_error.image)
        if rank < _MAX_EVIDENCE_IMAGES:
            windows = [
                sample.load_window(label_error.image),
                *map(load_reference, label_error.neighbors),
            ]
        findings.append(_build_finding(sample, label_error, windows))
    return LabelCheck(findings, doubted, _describe_gaps(selection, uninformative))


def _get_untested_cause(samples: Sequence[AuditSample], use_labeller: bool) -> str | None:
    if not use_labeller:
        return "Labels are tested with the labeller, which --no-marks disables."
    if not samples[0].explainer.bundle.manifest.labeller:
        return "Labels are tested with the labeller, but the bundle was baked without it."
    if (count := len(samples[0].files)) < MIN_IMAGES:
        return f"Testing labels needs at least {MIN_IMAGES} photos, but there are {count}."
    return None


def _describe_gaps(selection: Selection, uninformative: list[str]) -> str | None:
    causes = []
    if uninformative:
        causes.append(
            f"The labeller cannot judge the labels {', '.join(uninformative)}; more photos of each "
            "class may help."
        )
    if count := selection.omitted_error_count:
        causes.append(
            f"The labels of {count} misclassified photos were not examined, since the labeller is "
            "slow. Audit the photos in smaller sets to examine all."
        )
    return " ".join(causes) or None


def _flag_labels(
    samples: Sequence[AuditSample], selection: Selection, references: References, labeller: Labeller
) -> tuple[list[_LabelError], list[str]]:
    """Return the flagged labels, and a name for each sample that the labeller cannot judge."""
    images, embeddings = selection.images, label_noise.center_embeddings(references.embeddings)
    smoother, label_errors, uninformative = label_noise.compute_smoother(embeddings), [], []
    for sample_index, sample in enumerate(samples):
        labels = np.array([*sample.labels[images], *references.gallery_labels])
        classes = np.union1d(labels, sample.predicted[images])
        name_scores = embeddings @ _embed_names(labeller, sample, classes).T
        estimates = label_noise.estimate_label_noise(
            smoother,
            np.searchsorted(classes, labels),
            name_scores,
            sample.margins[images],
            selection.weights,
        )
        if estimates is None:
            is_binary = sample.binary_label is not None
            uninformative.append(sample.get_finding_label(0) if is_binary else "of these classes")
            continue
        probabilities, alternatives, evidence = estimates
        threshold = _MIN_BINARY_PROBABILITY if len(classes) == 2 else _MIN_PROBABILITY
        for row in np.flatnonzero((probabilities >= threshold) & (evidence > _MIN_EVIDENCE)):
            alternative = int(classes[alternatives[row]])
            nearest = np.argsort(-(embeddings @ embeddings[row]))
            nearest = nearest[nearest != row]
            is_match = labels[nearest] == alternative
            neighbors = nearest[is_match][:_DISPLAYED_NEIGHBOR_COUNT].tolist()
            votes, image = int(is_match[:_NEIGHBOR_COUNT].sum()), int(images[row])
            label_errors.append(
                _LabelError(probabilities[row], sample_index, image, alternative, votes, neighbors)
            )
    return label_errors, uninformative


def _embed_names(labeller: Labeller, sample: AuditSample, classes: Array) -> Array:
    """Return the centered (classes, features) embeddings of the names of `classes`."""
    labels = sample.explainer.spec.labels
    names = [labels[index].replace("_", " ") for index in classes if index < len(labels)]
    texts = labeller.embed_texts(names, QuietProgress())
    # The absence of a multi-label model's label has no name.
    texts = np.pad(texts, [(0, len(classes) - len(names)), (0, 0)])
    return np.asarray(texts - texts.mean(axis=0))


def _build_finding(
    sample: AuditSample, label_error: _LabelError, windows: Sequence[Pixels]
) -> AuditFinding:
    """`windows` are the image and its neighbors, or are empty for a finding without evidence."""
    *_, image, alternative, votes, neighbors = label_error
    file, other = sample.files[image], sample.get_class_name(alternative)
    name, error = sample.get_finding_label(sample.labels[image]), sample.get_error_type(alternative)
    description = {
        None: f"labelled {name}, but looks like {other}",
        "false_negative": f"labelled {name}, but does not look like it",
        "false_positive": f"not labelled {name}, but looks like it",
    }[error]
    summary, evidence = f"{file.name} is {description}", []
    if 2 * votes > _NEIGHBOR_COUNT:
        summary += f": {votes} of the {_NEIGHBOR_COUNT} most similar photos are {other}"
    if windows:
        caption = description + (f". Beside it: similar photos of {other}" if neighbors else "")
        jpeg = removal.render_evidence(windows)
        evidence.append(Evidence(file=str(file), caption=caption, jpeg=jpeg))
    lead = round(max(float(sample.margins[image]), 0), 4)
    return AuditFinding(
        kind="label",
        label=name,
        other=None if error else other,
        error=error,
        file=str(file),
        files=(str(file),),
        summary=f"{summary}.",
        effect=lead,
        interval=(lead, lead),
        measure="the model's lead in logits against the label, or 0 if it predicts the label",
        advice=_ADVICE,
        evidence=tuple(evidence),
    )
