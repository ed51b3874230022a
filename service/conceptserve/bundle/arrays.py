"""A bundle's arrays, and their validation.

Each array's annotation names its axes. A second annotation marks an integer array, and names the
axis that it indexes. The dotted field names are the stored keys, so renaming one needs a migration.
"""

from dataclasses import dataclass, fields, is_dataclass
from typing import Any, get_args, get_type_hints

import numpy as np

from conceptserve.core.arrays import Array
from conceptserve.core.errors import BundleError
from conceptserve.methods.detection.detectors import Detectors
from conceptserve.methods.filters import FilterLists
from conceptserve.methods.tcav import ClassResults, ConceptVectors


@dataclass(frozen=True)
class BundleArrays:
    """Everything that a bake learnt about the concepts."""

    filters: FilterLists
    cavs: ConceptVectors
    tcav: ClassResults
    detectors: Detectors


def flatten_arrays(tree: Any, prefix: str = "") -> dict[str, Array]:
    """Return the arrays of nested dataclasses as float32 or int32, keyed like "cavs.vectors"."""
    flat: dict[str, Array] = {}
    for field in fields(tree):
        value = getattr(tree, field.name)
        if is_dataclass(value):
            flat |= flatten_arrays(value, f"{prefix}{field.name}.")
        else:
            dtype = np.float32 if value.dtype.kind == "f" else np.int32
            flat[prefix + field.name] = np.asarray(value, dtype=dtype, order="C")
    return flat


def unflatten_arrays[T](tree_type: type[T], arrays: dict[str, Array], sizes: dict[str, int]) -> T:
    """Invert `flatten_arrays`. Raise BundleError for a missing, unknown or invalid array.

    `sizes` holds the lengths of the axes known so far, and gains the others as they first appear.
    """
    unused = dict(arrays)

    def build_node(node_type: Any, prefix: str) -> Any:
        values = {}
        for name, hint in get_type_hints(node_type, include_extras=True).items():
            key = prefix + name
            if isinstance(hint, type):
                values[name] = build_node(hint, f"{key}.")
            elif key in unused and _is_valid_array(unused[key], hint, sizes):
                values[name] = unused.pop(key)
            else:
                raise BundleError(f"the array {key} is missing or has an invalid shape or value")
        return node_type(**values)

    tree: T = build_node(tree_type, "")
    if unused:
        raise BundleError(f"it has the unknown array {min(unused)[:100]!r}: upgrade conceptserve")
    return tree


def _is_valid_array(array: Array, hint: Any, sizes: dict[str, int]) -> bool:
    _, axes, *indexed_axes = get_args(hint)
    if array.ndim != len(axes.split()) or array.dtype != (np.int32 if indexed_axes else np.float32):
        return False
    for axis, size in zip(axes.split(), array.shape, strict=True):
        if size != (int(axis) if axis.isdecimal() else sizes.setdefault(axis, size)):
            return False
    if not indexed_axes:
        return bool(np.isfinite(array).all())
    return bool(((array >= 0) & (array < sizes.get(indexed_axes[0], np.inf))).all())
