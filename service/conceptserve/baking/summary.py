"""The text summary of a finished bake."""

import re
from collections import defaultdict

from conceptserve.bundle.storage import Bundle
from conceptserve.methods.concept import ConceptKind
from conceptserve.sources.labeller.vocabulary import BUILTIN_VOCABULARY, load_builtin_words


def summarize_bake(bundle: Bundle) -> str:
    """Return one sentence with the number of concepts of each kind in `bundle`."""
    concepts, kinds = bundle.manifest.concepts, []
    if word_count := sum(concept.kind is ConceptKind.WORD for concept in concepts):
        kinds.append(f"{word_count} from words")
    if is_named := [not concept.unnamed for concept in concepts if concept.is_discovered]:
        kinds.append(f"{len(is_named)} discovered, {sum(is_named)} of them named")
    detail = f" ({'; '.join(kinds)})" if kinds else ""
    return f"Baked {len(concepts)} concepts{detail} of {bundle.manifest.model.name}"


def describe_omitted_concepts(bundle: Bundle) -> list[str]:
    """Return one line per cause for the dropped and undetectable concepts of `bundle`."""
    manifest, recipe = bundle.manifest, bundle.manifest.recipe
    only_built_in = recipe.word_lists == (BUILTIN_VOCABULARY,) and not recipe.concepts
    built_in = {(w.category, w.name) for w in load_builtin_words()} if only_built_in else set()
    listed = [c for c in manifest.dropped if (c.category, c.name) not in built_in]
    groups = defaultdict(list)
    for concept in listed:
        if match := re.match(r"\d+ of the (\d+)", concept.reason):
            groups[f"Dropped, with fewer than {match[1]} examples"].append(concept.name)
        else:
            reason = re.sub(" as .*", " as another concept", concept.reason)
            groups[f"Dropped, since {reason}"].append(concept.name)
    if undetectable := [concept.name for concept in manifest.concepts if not concept.detectable]:
        groups["Never listed as detected, since the layer cannot tell them apart"] = undetectable
    lines = [f"{cause} ({len(names)}): {', '.join(names)}" for cause, names in groups.items()]
    if count := len(manifest.dropped) - len(listed):
        lines.append(f"{count} built-in words were left out; `inspect --full` gives the reasons.")
    return lines
