"""The stage that names discovered concepts with the labeller."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain

from conceptserve.baking.concept_sources import name_evidence
from conceptserve.baking.concept_sources.discovery import Discovery
from conceptserve.baking.concept_sources.name_evidence import ConceptRegion, NameEvidence
from conceptserve.baking.concept_sources.name_selection import ConceptName, NameSelector
from conceptserve.baking.runner import ShardRunner
from conceptserve.methods.annotation.appearance import describe_appearance
from conceptserve.methods.annotation.names import MIN_TEST_IMAGES
from conceptserve.methods.concept import Concept, ConceptKind
from conceptserve.methods.tcav import ClassResults
from conceptserve.sources.labeller.class_synonyms import find_restated_classes
from conceptserve.sources.labeller.vocabulary import normalize_phrase
from conceptserve.sources.labeller.word_finder import WordFinder


def assign_concept_names(
    runner: ShardRunner,
    finder: WordFinder,
    discovery: Discovery,
    concepts: Sequence[Concept],
    tcav: ClassResults,
) -> list[Concept]:
    """Name and describe the discovered ones of `concepts`, which are the columns of `tcav`."""
    evidence, base_rates = name_evidence.collect_evidence(runner, finder, discovery)
    if not finder.close_ups:
        influences = abs(tcav.influence).max(axis=0).tolist()
        ranked = sorted(zip(influences, concepts, strict=True), key=lambda pair: -pair[0])
        ranked_evidence = [evidence[c.id] for _, c in ranked if c.unnamed and c.id in evidence]
        name_evidence.add_mosaics(runner, finder.labeller, discovery.images, ranked_evidence)
    spec, labels = runner.context.spec, set(tcav.classes.tolist())
    restated = find_restated_classes(finder.labeller, spec, runner.progress)
    restated = {name: indices for name, indices in restated.items() if labels & {*indices}}
    return apply_names(concepts, evidence, NameSelector(finder, evidence, base_rates, restated))


def apply_names(
    concepts: Sequence[Concept], evidence: Mapping[str, NameEvidence], selector: NameSelector
) -> list[Concept]:
    """Name the unnamed `concepts`, validate the names in each class, and add descriptions."""
    names = selector.select_names([concept.id for concept in concepts if concept.unnamed])
    for c in concepts:
        if c.id in evidence and c.model_labelled:  # `restore_names` named it.
            names[c.id] = selector.find_words(c.name, c.phrase or c.name, c.word_category)
    # Concepts with one name are merged, so the name is validated on the regions of all of them.
    members: dict[str, list[NameEvidence]] = defaultdict(list)
    for concept_id, name in names.items():
        members[name.name].append(evidence[concept_id])

    def update_concept(concept: Concept) -> Concept:
        regions = evidence[concept.id].regions
        if name := names.get(concept.id):
            rejected = _find_rejected_regions(selector, name, members[name.name])
            concept = _copy_name(concept, name.name, name.phrase, name.category)
            concept = concept.replace(rejected_classes=tuple(sorted(rejected)))
            regions = list(chain(*rejected.values())) or regions
        description = describe_appearance([region.appearance for region in regions])
        return concept.replace(description=description)

    return [update_concept(concept) if concept.id in evidence else concept for concept in concepts]


def _find_rejected_regions(
    selector: NameSelector, name: ConceptName, members: Sequence[NameEvidence]
) -> dict[int, list[ConceptRegion]]:
    """Return the strongest regions of `members` in each class where `name` does not fit them."""
    return {
        label: regions
        for label, regions in name_evidence.merge_class_regions(members).items()
        if (len(regions) >= MIN_TEST_IMAGES and not selector.is_supported(name, regions))
        # A multi-label image may show another of its labels.
        or (all(len(r.classes) == 1 for r in regions) and selector.contradicts_class(name, label))
    }


def restore_names(concepts: Sequence[Concept], matches: dict[str, Concept]) -> list[Concept]:
    """Give each unnamed one of `concepts` the model-labeled name of its match, if any."""
    return [
        _copy_name(concept, match.name, match.phrase, match.word_category)
        if concept.unnamed and (match := matches.get(concept.id)) and match.model_labelled
        else concept
        for concept in concepts
    ]


def _copy_name(concept: Concept, name: str, phrase: str | None, category: str | None) -> Concept:
    return concept.replace(
        name=name, phrase=phrase, word_category=category, model_labelled=True, unnamed=False
    )


def merge_duplicate_names(
    concepts: Sequence[Concept], previous_concepts: Sequence[Concept]
) -> list[Concept]:
    """Merge each discovered concept with the other `concepts` of the same name.

    The merge target is a human-labeled concept if there is one. Next is the one with that name in
    `previous_concepts`, since notes and logged results refer to its id.
    """
    previous_names = {(concept.id, concept.name) for concept in previous_concepts}

    def get_rank(concept: Concept) -> tuple[bool, bool, bool]:
        is_new = (concept.id, concept.name) not in previous_names
        return concept.model_labelled, is_new, not concept.is_discovered

    discovered = {normalize_phrase(c.name) for c in concepts if c.is_visible and c.is_discovered}
    target_ids: dict[str, str] = {}
    for concept in sorted(concepts, key=get_rank):
        name = normalize_phrase(concept.name)
        if concept.is_visible and concept.category != "colour" and name in discovered:
            target_ids.setdefault(name, concept.id)
    merged = []
    for concept in concepts:
        target_id = target_ids.get(normalize_phrase(concept.name), concept.id)
        if concept.is_visible and target_id != concept.id and concept.kind != ConceptKind.ANNOTATED:
            concept = concept.replace(merged_into=target_id)
        merged.append(concept)
    return merged
