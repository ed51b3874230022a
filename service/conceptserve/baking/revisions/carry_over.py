"""Carrying an earlier bundle's taught concepts, names, merges and hides into a new bake."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain

from conceptserve.baking.config.request import BakeRequest
from conceptserve.baking.inputs import BakeInputs
from conceptserve.baking.runner import ShardRunner, WorkerContext
from conceptserve.baking.stages.images import BakeImage, run_model
from conceptserve.baking.validation.accuracy import format_list
from conceptserve.bundle.edits import ConceptEdit, Edits, TaughtConcept
from conceptserve.bundle.repairs import RepairRecord
from conceptserve.bundle.storage import Bundle
from conceptserve.bundle.table import ConceptTable
from conceptserve.bundle.taught_examples import TaughtExample, read_examples
from conceptserve.core.errors import ConceptServeError
from conceptserve.core.options import Runtime
from conceptserve.core.progress import Progress
from conceptserve.core.records import Scope
from conceptserve.explain.explainer import Explainer
from conceptserve.explain.footprints import FootprintReader
from conceptserve.methods.concept import Concept
from conceptserve.methods.discovery.matching import Footprint, FootprintMatcher
from conceptserve.models.loading import is_factory, is_factory_required

_MATCHING_IMAGES_PER_CLASS = 30
_MAX_LISTED = 100


@dataclass
class CarryOver:
    """The state that a bake inherits from the previous bundle."""

    edits: dict[str, ConceptEdit]
    progress: Progress
    taught: dict[TaughtConcept, list[TaughtExample]] = field(default_factory=dict)
    previous_explainer: Explainer | None = None
    """Set if the previous bundle has discovered concepts to match."""
    not_carried_over: list[str] = field(default_factory=list)
    """Everything that is not carried over, each with the cause."""
    repairs: tuple[RepairRecord, ...] = ()
    """The previous bundle's repairs, if the weights are still the repaired ones."""

    @property
    def previous_concepts(self) -> Sequence[Concept]:
        return self.previous_explainer.bundle.manifest.concepts if self.previous_explainer else ()

    def report_omitted(self, descriptions: Sequence[str], cause: str) -> None:
        if descriptions:
            self.not_carried_over += [f"{description}: {cause}" for description in descriptions]
            listing = format_list(descriptions, _MAX_LISTED)
            self.progress.note(f"Not carried over, since {cause}: {listing}.")

    def select_applicable_edits(self, concepts: Sequence[Concept]) -> Edits:
        """Return the edits that apply to `concepts`, and report the others."""
        ids = {concept.id for concept in concepts}
        absent = [key for key in self.edits if key not in ids]
        self.drop_edits(absent, "the new bundle has no such concept")
        orphans = [key for key, edit in self.edits.items() if edit.merged_into not in {"", *ids}]
        self.drop_edits(orphans, "what they were merged into is gone")
        return Edits(taught=tuple(self.taught), concepts=self.edits)

    def drop_edits(self, concept_ids: Sequence[str], cause: str) -> None:
        self.report_omitted([self.edits.pop(key).describe() for key in concept_ids], cause)

    def match_discovered_concepts(
        self, runner: ShardRunner, table: ConceptTable, classes: dict[int, list[BakeImage]]
    ) -> dict[str, Concept]:
        """Map each discovered concept's id to the previous concept with a matching footprint."""
        explainer = self.previous_explainer
        if explainer is None or not any(concept.is_discovered for concept in table.concepts):
            return {}
        old_runner = ShardRunner.from_explainer(explainer, runner.progress)
        images = list(chain(*(group[:_MATCHING_IMAGES_PER_CLASS] for group in classes.values())))
        jobs = [(image.source, None) for image in images]
        old_images = run_model(old_runner, "Running the earlier model", jobs, seed=0)
        results = zip(old_images, images, strict=True)
        pairs = [(old, new) for old, new in results if isinstance(old, BakeImage)]
        old_reader = FootprintReader(explainer.spec, explainer.bundle.table)
        new_reader = FootprintReader(runner.context.spec, table)

        def read_pair(_: WorkerContext, pair: tuple[BakeImage, BakeImage]) -> list[Footprint]:
            old = pair[0].read_activations(old_runner.context, early_features=True)
            new = pair[1].read_activations(runner.context, early_features=True)
            old_footprint = old_reader(old.features, old.early_features)
            return [old_footprint, new_reader(new.features, new.early_features)]

        matcher = FootprintMatcher(len(old_reader.concepts), len(new_reader.concepts))
        for footprints in old_runner.map_items("Matching concepts", read_pair, pairs):
            matcher.add(*footprints)
        matches = matcher.match_concepts().items()
        return {new_reader.concepts[new].id: old_reader.concepts[old] for new, old in matches}

    def restore_ids(self, concepts: list[Concept], matches: dict[str, Concept]) -> list[Concept]:
        """Give each matched concept the id of its match, which edits and notes refer to."""
        used_ids = {concept.id for concept in concepts if concept.id not in matches}
        # Matches that were merged by name use the id of their merge target, and are assigned last.
        merge_targets = {key: c.merged_into for key, c in matches.items() if c.id not in self.edits}
        changes: dict[str, dict[str, object]] = {}
        for key in sorted(matches, key=lambda key: merge_targets.get(key) is not None):
            target_id = merge_targets.get(key) or matches[key].id
            changes[key] = {"merged_into" if target_id in used_ids else "id": target_id}
            used_ids.add(target_id)
        if self.previous_explainer is not None:
            cause, known_ids = "the new model has no match for them", {*used_ids, *self.edits}
            discovered = [concept for concept in self.previous_concepts if concept.is_discovered]
            self.report_omitted([repr(c.name) for c in discovered if c.id not in known_ids], cause)
            self.drop_edits([key for key in self.edits if key not in used_ids], cause)
        return [
            c.replace(inherited=True, **changes[c.id]) if c.id in changes else c for c in concepts
        ]


def prepare_carry_over(request: BakeRequest, inputs: BakeInputs, runtime: Runtime) -> CarryOver:
    """Determine what can be carried over, and report what cannot. No image is processed."""
    recipe, previous = request.recipe, request.previous
    carry = CarryOver(dict(recipe.edits.concepts), request.progress)
    for taught in recipe.edits.taught:
        description = f"the taught {taught.name!r}"
        if taught.key in map(recipe.names.translate, inputs.concept_keys):
            carry.report_omitted([description], "a data set now has that concept")
        elif examples := previous and read_examples(previous.path, taught.key):
            carry.taught[taught] = examples
        else:
            carry.report_omitted([description], "its examples are not at hand")
    if previous is None:
        return carry
    _carry_over_repairs(carry, previous.manifest.repairs, Scope.WEIGHTS in request.scopes)

    concepts = {concept.id: concept for concept in previous.table.concepts}
    source_ids = set(recipe.names.assign_ids(inputs.concept_keys).values())
    source_ids |= {word.to_concept().id for word in inputs.words}
    source_ids |= {taught.key.id for taught in recipe.edits.taught}
    removed = [c for c in concepts.values() if not c.is_discovered and c.id not in source_ids]
    carry.report_omitted([repr(c.name) for c in removed], "no source of this bake has them")
    for concept in removed:
        carry.edits.pop(concept.id, None)
    unknown = [
        key
        for key, edit in carry.edits.items()
        if key not in {*concepts, *source_ids} or edit.merged_into not in {"", *concepts}
    ]
    carry.drop_edits(unknown, "the earlier bundle did not keep enough of them")

    if discovered := {key for key, concept in concepts.items() if concept.is_discovered}:
        cause = "this bake discovers nothing"
        if recipe.is_discovery_enabled:
            try:
                carry.previous_explainer = _load_previous_explainer(previous, request, runtime)
            except ConceptServeError as error:
                cause = f"the earlier model cannot be loaded ({str(error).rstrip('.')})"
        if carry.previous_explainer is None:
            edited = [k for k, e in carry.edits.items() if discovered & {k, e.merged_into}]
            carry.drop_edits(edited, cause)
    return carry


def _carry_over_repairs(
    carry: CarryOver, repairs: tuple[RepairRecord, ...], has_same_weights: bool
) -> None:
    """Keep the records of `repairs` if the weights are unchanged, and report either outcome."""
    for record in repairs:
        description = f"the repair that ignores {format_list(record.concept_names, _MAX_LISTED)}"
        if has_same_weights:
            carry.progress.note(f"The weights are the earlier bundle's, and include {description}.")
        else:
            carry.report_omitted([description], "the weights are new")
            carry.progress.note(f"To repeat it on the new bundle: {record.format_command()}")
    carry.repairs = repairs if has_same_weights else ()


def _load_previous_explainer(previous: Bundle, request: BakeRequest, runtime: Runtime) -> Explainer:
    """Load `previous`. If it needs a factory, use the new model's; the weights are verified."""
    model = None
    if is_factory_required(previous.manifest.model, previous.weights):
        named = request.recipe.model.architecture
        model = request.module or (named if is_factory(named) else None)
    return Explainer.load(previous, model=model, many=True, **runtime.model_dump())
