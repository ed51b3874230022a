"""Clustering concepts across classes, as ConceptExplainer does (Huang et al. 2023)."""

import numpy as np

from conceptserve.core.arrays import Array

_MAX_GROUPS = 30


def group_concepts(
    vectors: Array, method: str, group_count: int | None, seed: int
) -> tuple[Array, dict[int, float]]:
    """Cluster (concepts, filters) `vectors`. Return their groups, and each count's silhouette.

    `group_count` defaults to the count with the highest silhouette.
    """
    # These take a second to import, and a bake with no classes does not need them.
    from scipy.cluster.hierarchy import fcluster, ward
    from scipy.spatial.distance import squareform
    from sklearn.cluster import KMeans
    from sklearn.metrics import pairwise_distances, silhouette_score

    max_count = len(np.unique(vectors, axis=0)) - 1
    group_count = group_count and min(group_count, max_count)
    sizes = sorted(k for k in {*range(_MAX_GROUPS + 1), group_count or 0} if 2 <= k <= max_count)
    if not sizes:
        return np.zeros(len(vectors), int), {}
    distances = pairwise_distances(vectors)
    if method == "kmeans":
        labels = {k: KMeans(k, n_init=3, random_state=seed).fit_predict(vectors) for k in sizes}
    else:
        tree = ward(squareform(distances, checks=False))
        labels = {k: fcluster(tree, k, "maxclust") - 1 for k in sizes}
    silhouettes = {
        k: round(float(silhouette_score(distances, groups, metric="precomputed")), 4)
        for k, groups in labels.items()
        if groups.any()  # Equal distances cannot always be cut.
    }
    return labels[group_count or max(sizes, key=lambda k: silhouettes.get(k, -1))], silhouettes
