"""The contribution of each detected concept to a logit (after Zhou et al. 2018).

Each cell's activation, minus the reference mean, is decomposed into a non-negative combination of
the detected concepts' CAVs and a residual. A concept's contribution is the dot product of the
gradient with its component, summed over cells. Overlapping concepts are fitted jointly, so nothing
is counted twice, and the residual stays unexplained.
"""

from typing import NamedTuple

from conceptserve.core import arrays
from conceptserve.core.arrays import Batch, get_array_namespace, scatter, take_along_axis
from conceptserve.methods.grids import flatten_grid, normalize_rows

MIN_CONFIDENCE = 0.2
MAX_DETECTED = 48
MAX_BASIS = 64
_DUPLICATE_MAP_CORRELATION = 0.7
DUPLICATE_DIRECTION_COSINE = 0.8

# Keeps two equal directions from making the system singular.
_RIDGE = 1e-4
# Near the geometric mean of the overlaps' eigenvalues, where the iteration is fastest.
_SHIFT = 0.4
_INVERSION_STEPS = 13
_MAX_ROUNDS, _STEPS_PER_ROUND = 20, 10
_CONVERGENCE_TOLERANCE = 1e-5


def suppress_duplicate_concepts(
    confidence: Batch, maps: Batch, concepts: Batch, is_similar: Batch
) -> Batch:
    """Of two similar concepts with correlated maps, retain only the more confident.

    An example is car and truck on one van. Return an (images, candidates) mask of those retained.

    Args:
        confidence: (images, candidates); zero for a candidate that is not to be reported.
        maps: (images, rows, columns, candidates).
        concepts: (images, candidates) concept indices.
        is_similar: (concepts, concepts); true where two have similar directions in the layer.
    """
    is_reported = confidence > 0
    order = select_positive(confidence, MAX_DETECTED)
    flat_maps = take_along_axis(flatten_grid(maps).mT, order)
    flat_maps = normalize_rows(flat_maps - flat_maps.mean(axis=2, keepdims=True))
    slots, indices = arrays.arange(order.shape[1], order), take_along_axis(concepts, order)
    is_distinct = ~(
        is_similar[indices[:, :, None], indices[:, None, :]]
        & (flat_maps @ flat_maps.mT > _DUPLICATE_MAP_CORRELATION)
        & (slots[:, None] < slots)
    )
    retained = take_along_axis(is_reported, order)
    for slot in arrays.list_selected_columns(~is_distinct.all(axis=2)):
        retained = retained & (is_distinct[:, slot] | ~retained[:, slot, None])
    return scatter(retained, order, get_array_namespace(is_reported).zeros_like(is_reported))


class Decomposition(NamedTuple):
    """Each cell as a non-negative combination of CAVs."""

    basis: Batch
    """(images, slots): concept indices."""
    coefficients: Batch
    """(images, cells, slots). Padding slots are zero."""

    def compute_contributions(self, sensitivity: Batch) -> Batch:
        """Return (images, concepts) contributions, given the gradient along each CAV.

        `sensitivity` is (images, cells, concepts), or (images, 1, concepts) if uniform over cells.
        """
        gradients = take_along_axis(sensitivity.mT, self.basis).mT
        output = get_array_namespace(gradients).zeros_like(sensitivity[:, 0])
        return scatter((self.coefficients * gradients).sum(axis=1), self.basis, output)


def decompose_cells(
    projections: Batch, overlaps: Batch, priority: Batch, confidence_penalties: Batch | None = None
) -> Decomposition:
    """Decompose each cell over the concepts whose `priority` is positive, up to MAX_BASIS of them.

    Args:
        projections: (images, cells, concepts): each cell's offset along each CAV.
        overlaps: (concepts, concepts): the cosines between CAVs.
        priority: (images, concepts).
        confidence_penalties: (images, concepts), from 0 to 1. A concept's projection is reduced by
            this fraction, which shifts its coefficient to other concepts that fit the cell.
    """
    basis = select_positive(priority, MAX_BASIS)
    used = take_along_axis(priority, basis)[:, None, :] > 0
    gram = overlaps[basis[:, :, None], basis[:, None, :]] * (used & used.mT)
    products = take_along_axis(projections.mT, basis).mT * used
    if confidence_penalties is None:
        return Decomposition(basis, solve_batched_nnls(gram, products))
    weights = 1 - take_along_axis(confidence_penalties, basis)
    coefficients = solve_batched_nnls(gram, products * weights[:, None])
    # The penalties set only the proportions, so each cell is rescaled to its least-squares fit.
    fit = (coefficients * products).sum(axis=2, keepdims=True)
    squared_norm = (coefficients * (coefficients @ gram)).sum(axis=2, keepdims=True)
    return Decomposition(basis, coefficients * fit / squared_norm.clip(min=1e-12))


def solve_batched_nnls(gram: Batch, products: Batch) -> Batch:
    """Solve non-negative least squares for every cell, by the modulus method (Bai 2010).

    `gram`, G, is (batch, slots, slots). `products`, b, and the result are (batch, cells, slots).
    The solution is x + |x| at the fixed point of (G + sI) x = (sI − G) |x| + b, which needs only
    matrix products.
    """
    xp, size = get_array_namespace(gram), gram.shape[-1]
    identity = xp.eye(size, dtype=gram.dtype, device=gram.device)
    shifted = gram + (_SHIFT + _RIDGE) * identity
    # Newton-Schulz iteration. No eigenvalue of a Gram matrix of unit vectors exceeds `size`.
    inverse, doubled = identity / (size + 2 * _SHIFT), 2 * identity
    for _ in range(_INVERSION_STEPS):
        inverse = inverse @ (doubled - shifted @ inverse)
    reflection, start = 2 * _SHIFT * inverse - identity, products @ inverse
    point = start
    for _ in range(_MAX_ROUNDS):
        previous = point
        for _ in range(_STEPS_PER_ROUND):
            point = abs(point) @ reflection
            point += start
        if arrays.is_on_host(point) and _has_converged(point, previous):
            break
    return arrays.as_batch(point + abs(point))


def select_positive(keys: Batch, max_count: int, min_count: int = 0) -> Batch:
    """Return the indices of each row's largest `keys`, enough to include the positive ones."""
    count = max(min_count, arrays.count_selected_columns(keys > 0, max_count))
    return arrays.argsort_descending(keys)[:, :count]


def _has_converged(point: Batch, previous: Batch) -> bool:
    change = abs(point - previous).max(axis=(1, 2), initial=0)
    return bool((change <= _CONVERGENCE_TOLERANCE * abs(point).max(axis=(1, 2), initial=0)).all())
