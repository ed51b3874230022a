"""The overview screen: its summary, findings, and the layouts of the class and concept maps."""

import math
import shlex
from collections import Counter, defaultdict
from operator import itemgetter

import numpy as np
from scipy.cluster.hierarchy import complete, fcluster
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE

from conceptserve.analysis.class_concepts import rank_class_concepts
from conceptserve.bundle.gallery import Gallery
from conceptserve.bundle.storage import Bundle
from conceptserve.core.arrays import Array
from conceptserve.explorer.queries import Json
from conceptserve.explorer.queries.classes import ClassQueries, is_noticeable
from conceptserve.explorer.queries.concepts import ConceptQueries, get_probability, is_image_correct
from conceptserve.explorer.queries.contrast import explain_label_errors, read_contrast
from conceptserve.methods.grids import normalize_rows

_MAX_FINDINGS = 5
_IMAGES_PER_FINDING = 3
_CLASS_GRID = (8, 4)
_MAX_CLASS_CELLS = 24
_MAP_ASPECT = 1.8
_ROW_HEIGHT = math.sqrt(3) / 2
_MAX_CLASSES_FOR_PCA = 6


def build_overview(classes: ClassQueries) -> Json:
    """Return the model, its classes and its concepts, which the page loads once."""
    queries = classes.concepts
    bundle, gallery, manifest = queries.bundle, queries.gallery, queries.bundle.manifest
    cells = compute_hexagon_layout(bundle.arrays.cavs.vectors, queries.groups).tolist()
    patches = gallery.index.patches if gallery else {}
    fields = {"id", "name", "category", "model_labelled", "unnamed", "samples", "auc", "detectable"}
    return {
        "name": manifest.model.name,
        "layer": manifest.model.split.layer.name,
        "command": _format_bake_command(bundle),
        "task": queries.task,
        "labels": manifest.model.labels,
        "images": gallery and _count_images(queries, gallery),
        "filters": manifest.model.split.layer.channels,
        "has_gallery": gallery is not None,
        "has_contributions": queries.mean_contributions is not None,
        "has_labeller": manifest.labeller is not None,
        "repairs": [repair.format_summary() for repair in manifest.repairs],
        "predicted_only": _find_predicted_only_classes(queries),
        "silhouettes": queries.silhouettes,
        "classes": _list_classes(queries),
        "concepts": [
            {
                **concept.model_dump(include=fields),
                "group": int(queries.groups[index]),
                "cell": cells[index],
                "patches": len(patches.get(concept.id, ())),
                "main_entry": classes.get_main_entry(index),
            }
            for index, concept in enumerate(manifest.concepts)
        ],
    }


def _format_bake_command(bundle: Bundle) -> str:
    """Return the bake command that adds class images.

    It repeats the bundle's recipe only if the recipe's data or the weights are available.
    """
    options = ["--from", str(bundle.path), "--gallery"]
    if bundle.origin.data is None and not bundle.weights:
        options = ["--model", bundle.manifest.recipe.model.architecture]
    return shlex.join(["conceptserve", "bake", *options, "--classes", "FOLDER", "--out", "NEW"])


def _count_images(queries: ConceptQueries, gallery: Gallery) -> Json:
    """Return the numbers of distinct images and of correct predictions in `gallery`."""
    images = [gallery.index.photos[index] for index in gallery.distinct_images]
    correct_count = sum(is_image_correct(image, queries.task) for image in images)
    return {"total": len(images), "correct": correct_count}


def _find_predicted_only_classes(queries: ConceptQueries) -> dict[int, int]:
    """Map each predicted class with no images to the class that is most often taken for it."""
    images = queries.gallery.index.photos if queries.gallery else ()
    pairs = Counter((e.predicted, e.label) for e in images if e.predicted not in queries.class_rows)
    return dict(pair for pair, _ in reversed(pairs.most_common()))


def _list_classes(queries: ConceptQueries) -> list[Json]:
    gallery = queries.gallery
    influence = queries.tcav.influence
    centers = gallery.read_array("class_centres") if gallery else influence
    cells = compute_class_layout(centers).tolist()
    return [
        {"label": label, "cell": cells[row]}
        | (_summarize_class(queries, gallery, label) if gallery else {})
        for label, row in queries.class_rows.items()
    ]


def _summarize_class(queries: ConceptQueries, gallery: Gallery, label: int) -> Json:
    """Return a class's accuracy and cover image, or a regression output's range."""
    images = {index: gallery.index.photos[index] for index in queries.class_images[label]}
    if queries.task == "regression":
        values = [image.value or 0 for image in images.values()]
        return {"photos": len(images), "range": [min(values), max(values)]}
    groups = queries.group_by_outcome(label)
    return {
        "photos": len(images),
        # True negatives do not count, or every rare label would look accurate.
        "accuracy": len(groups["correct"]) / (count := sum(map(len, groups.values()))),
        "wrong": count - len(groups["correct"]),
        "cover": max((get_probability(image), index) for index, image in images.items())[1],
    }


def list_findings(classes: ClassQueries) -> Json:
    """Return the main findings of each kind. Without a gallery, only `reliance` is filled."""
    findings: Json = {"weak": [], "confusions": [], "label_errors": []}
    queries = classes.concepts
    if (gallery := queries.gallery) and queries.task != "regression":
        findings["weak"] = _find_weak_classes(queries, gallery)
        if queries.task == "multi_label":
            findings["label_errors"] = _find_label_errors(classes)
        else:
            findings["confusions"] = _find_confusions(classes, gallery)
    return findings | {"reliance": _find_top_concepts(classes)}


def _find_weak_classes(queries: ConceptQueries, gallery: Gallery) -> list[Json]:
    """Return the least accurate classes. Ties are broken by ascending mean probability."""
    images = gallery.index.photos
    entries: list[Json] = []
    for label, indices in queries.class_images.items():
        groups = queries.group_by_outcome(label)
        errors = [*groups["confused"], *groups["false_negative"], *groups["false_positive"]]
        ranked = sorted(errors or indices, key=lambda i: get_probability(images[i]))
        entry = {
            "label": label,
            "photos": len(groups["correct"]) + len(errors),
            "wrong": len(errors),
            "missed": len(groups["false_negative"]),
            "false_positives": len(groups["false_positive"]),
            "probability": sum(get_probability(images[i]) for i in indices) / len(indices),
            "pictures": ranked[:_IMAGES_PER_FINDING],
        }
        entries.append(entry)
    entries.sort(key=lambda entry: (-entry["wrong"] / entry["photos"], entry["probability"]))
    return entries[:_MAX_FINDINGS]


def _find_confusions(classes: ClassQueries, gallery: Gallery) -> list[Json]:
    """Return the most frequent confusions. The predicted class may have no gallery images."""
    images, groups = gallery.index.photos, defaultdict(list)
    for index in gallery.misprediction_rows:
        groups[images[index].label, images[index].predicted].append(index)
    largest = sorted(groups.items(), key=lambda item: -len(item[1]))[:_MAX_FINDINGS]
    return [
        {"label": label, "predicted": predicted}
        | _summarize_errors(indices, read_contrast(classes, indices))
        for (label, predicted), indices in largest
    ]


def _find_label_errors(classes: ClassQueries) -> list[Json]:
    """Return the largest groups of one label's false negatives or false positives."""
    errors = [
        (label, outcome, indices)
        for label in classes.concepts.class_images
        for outcome, indices in classes.concepts.group_by_outcome(label).items()
        if outcome != "correct"
    ]
    errors.sort(key=lambda error: -len(error[2]))
    return [
        {"label": label, "outcome": outcome}
        | _summarize_errors(indices, explain_label_errors(classes, indices))
        for label, outcome, indices in errors[:_MAX_FINDINGS]
    ]


def _summarize_errors(indices: list[int], breakdown: Json | None) -> Json:
    return {"wrong": len(indices), "pictures": indices[:_IMAGES_PER_FINDING], "why": breakdown}


def _find_top_concepts(classes: ClassQueries) -> list[Json]:
    """Return the top (class, concept) entries, selected by rank within a class, then by value."""
    queries, is_listed = classes.concepts, classes.is_visible
    means = None if queries.mean_contributions is None else classes.contributions
    if means is None:
        is_listed = is_listed & queries.is_tested
    candidates = []
    for row in queries.class_rows.values():
        is_signed = queries.task == "regression"
        ranking = rank_class_concepts(classes.tcav, means, row, is_listed, is_signed)
        magnitudes = np.array([abs(value) for _, value in ranking[:_MAX_FINDINGS]])
        if ranking and queries.task != "single_label":
            # Independent outputs have near-zero contributions from one another's concepts.
            magnitudes = magnitudes[is_noticeable(magnitudes)]
        candidates += [(i, -size, row, ranking[i].concept) for i, size in enumerate(magnitudes)]
    selected = sorted(candidates, key=itemgetter(0, 1))[:_MAX_FINDINGS]
    return [classes.get_entry(row, c) for *_, row, c in sorted(selected, key=itemgetter(1))]


def compute_class_layout(centers: Array) -> Array:
    """Map `centers` `(classes, features)` to grid cells `(classes, 2)`: column and row.

    Similar classes get nearby cells. Above `_MAX_CLASS_CELLS` classes, the nearest share a cell.
    """
    if len(centers) < 2:
        return np.zeros((len(centers), 2), int)
    vectors = normalize_rows(centers - centers.mean(axis=0))
    if len(vectors) <= _MAX_CLASSES_FOR_PCA:
        positions = _project_to_2d(vectors)
    else:
        perplexity = min(30, len(vectors) / 3)
        positions = TSNE(perplexity=perplexity, max_iter=500, random_state=0).fit_transform(vectors)
    clusters = np.arange(len(positions))
    if len(positions) > _MAX_CLASS_CELLS:
        clusters = fcluster(complete(positions), _MAX_CLASS_CELLS, "maxclust") - 1
    centroids = np.array([positions[clusters == i].mean(axis=0) for i in np.unique(clusters)])
    centroids = (centroids - centroids.min(axis=0) + 1e-6) / (np.ptp(centroids, axis=0) + 2e-6)
    cells = np.argwhere(np.ones(_CLASS_GRID))
    distances = cdist(centroids * np.subtract(_CLASS_GRID, 1), cells, "sqeuclidean")
    return np.asarray(cells[linear_sum_assignment(distances)[1]][clusters])


def compute_hexagon_layout(vectors: Array, groups: Array) -> Array:
    """Map `vectors` `(concepts, channels)` to hexagonal cells `(concepts, 2)`: column and row.

    Odd rows are offset by half a column to the right. The grid is bisected recursively, first
    between the `groups` and then within each, in the order of the concepts' principal
    components. Each group is therefore contiguous, and neighbors are similar.
    """
    columns = math.ceil(math.sqrt(len(vectors) * _MAP_ASPECT * _ROW_HEIGHT))
    cells = np.transpose(np.divmod(np.arange(len(vectors)), columns))[:, ::-1]
    centers = np.column_stack([cells[:, 0] + cells[:, 1] % 2 / 2, cells[:, 1] * _ROW_HEIGHT])
    points, cell_indices = _project_to_2d(vectors), np.zeros(len(vectors), int)

    def bisect(blocks: list[Array], free_cells: Array) -> None:
        if len(free_cells) == 1:
            cell_indices[blocks[0]] = free_cells
            return
        if len(blocks) == 1:
            blocks = list(blocks[0][:, None])
        axis = int(np.ptp(centers[free_cells], axis=0).argmax())
        blocks.sort(key=lambda block: points[block, axis].sum() / len(block))
        free_cells = free_cells[np.lexsort((cells[free_cells, 1 - axis], cells[free_cells, axis]))]
        ends = np.cumsum([len(block) for block in blocks[:-1]])
        cut = int(np.abs(ends - len(free_cells) / 2).argmin())
        bisect(blocks[: cut + 1], free_cells[: ends[cut]])
        bisect(blocks[cut + 1 :], free_cells[ends[cut] :])

    bisect([np.flatnonzero(groups == group) for group in np.unique(groups)], np.arange(len(cells)))
    return np.asarray(cells[cell_indices])


def _project_to_2d(vectors: Array) -> Array:
    if min(vectors.shape) < 2 or not np.ptp(vectors, axis=0).any():
        return np.zeros((len(vectors), 2))
    return np.asarray(PCA(2, random_state=0).fit_transform(vectors))
