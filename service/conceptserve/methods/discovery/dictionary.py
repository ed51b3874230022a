"""Discovering concepts as the atoms of a sparse, non-negative dictionary of cells.

Each cell, minus the reference mean, is a non-negative combination of a few unit vectors. These may
be signed, which suits a transformer's activations as well as a ReLU's. They are the concepts'
CAVs, and the combination is the one that `contributions` computes for a served image.
"""

from dataclasses import dataclass

import numpy as np

from conceptserve.core.arrays import Array
from conceptserve.methods.contributions import solve_batched_nnls
from conceptserve.methods.grids import normalize_rows

DUPLICATE_COSINE = 0.8
"""Two unit vectors with a larger cosine are one concept."""
# The L1 penalty for a cell of unit length. Lower values give atoms with overlapping maps; higher
# ones give one atom for the whole object.
_SPARSITY = 0.25
_CLUSTERING_ROUNDS, _CODING_ROUNDS = 15, 8
_MAX_CELLS = 20_000


@dataclass(frozen=True)
class Atom:
    """One direction of the dictionary, as a (filters,) unit vector."""

    vector: Array
    weight: float
    """The norm of the projection-weighted sum of the cells that are assigned to it."""
    peak: float
    """The median of its maximum projection, over the images in which it is active."""
    label: int
    """The class that contributed most to it."""


def fit_atoms(
    cells: Array, label: int, max_atoms: int, min_images: int, rng: np.random.Generator
) -> list[Atom]:
    """Fit up to `max_atoms` atoms to the class `label`.

    `cells` is (images, cells, filters), minus the reference mean. An atom that is some cell's
    largest projection in fewer than `min_images` images is dropped.
    """
    # Dividing by the root of the norm keeps both strong and weak cells from dominating.
    rows = cells.reshape(-1, cells.shape[2])
    rows = rows / np.sqrt(np.linalg.norm(rows, axis=1, keepdims=True) + 1e-12)
    sample = rows[rng.permutation(len(rows))[:_MAX_CELLS]]
    vectors = _fit_sparse_dictionary(sample, _cluster_rows(sample, max_atoms, rng))
    sums = select_largest_projection(rows @ vectors.T).T @ rows
    peaks = select_largest_projection(cells @ vectors.T).max(axis=1)
    atoms = [
        Atom(vector, float(np.linalg.norm(total)), float(np.median(peak[peak > 0])), label)
        for vector, total, peak in zip(vectors, sums, peaks.T, strict=True)
        if (peak > 0).sum() >= min_images
    ]
    return merge_duplicate_atoms(atoms)


def merge_duplicate_atoms(atoms: list[Atom]) -> list[Atom]:
    """Merge `atoms` of any classes until no two are duplicates. Sort by descending weight."""
    while atoms:
        atoms = sorted(atoms, key=lambda atom: -atom.weight)
        merged: list[Atom] = []
        vectors = np.zeros((len(atoms), len(atoms[0].vector)), np.float32)
        for atom in atoms:
            cosines = vectors[: len(merged) + 1] @ atom.vector
            if cosines[index := int(cosines.argmax())] > DUPLICATE_COSINE:
                first = merged[index]
                vector = normalize_rows(first.weight * first.vector + atom.weight * atom.vector)
                merged[index] = Atom(vector, first.weight + atom.weight, first.peak, first.label)
            else:
                index = len(merged)
                merged.append(atom)
            vectors[index] = merged[index].vector
        if len(merged) == len(atoms):
            break
        atoms = merged
    return atoms


def select_largest_projection(projections: Array) -> Array:
    """Zero all but each cell's largest positive entry of `projections`, (..., atoms)."""
    nearest = projections.argmax(axis=-1)[..., None] == np.arange(projections.shape[-1])
    return np.asarray(projections.clip(min=0) * nearest)


def _cluster_rows(rows: Array, count: int, rng: np.random.Generator) -> Array:
    """Return (count, filters) spherical k-means centers of `rows`, seeded as in k-means++."""
    energy = np.square(rows).sum(axis=1, dtype=np.float64)
    vectors, residual = [normalize_rows(rows.sum(axis=0))], energy
    while len(vectors) < count:
        explained = np.square((rows @ vectors[-1]).clip(min=0))
        residual = np.minimum(residual, energy - explained).clip(min=0)
        if residual.sum() <= 1e-6 * energy.sum():
            break
        vectors.append(normalize_rows(rows[rng.choice(len(rows), p=residual / residual.sum())]))
    centers = np.array(vectors)
    for _ in range(_CLUSTERING_ROUNDS):
        centers = normalize_rows(select_largest_projection(rows @ centers.T).T @ rows)
    return centers


def _fit_sparse_dictionary(rows: Array, vectors: Array) -> Array:
    """Refine (atoms, filters) `vectors` by alternating sparse coding and least squares."""
    penalty = _SPARSITY * np.linalg.norm(rows, axis=1, keepdims=True)
    for _ in range(_CODING_ROUNDS):
        overlaps, products = vectors @ vectors.T, rows @ vectors.T - penalty
        (codes,) = solve_batched_nnls(overlaps[None], products[None])
        gram = codes.T @ codes
        ridge = (1e-6 * np.trace(gram) + 1e-12) * np.eye(len(gram))
        vectors = normalize_rows(np.linalg.solve(gram + ridge, codes.T @ rows))
    return vectors
