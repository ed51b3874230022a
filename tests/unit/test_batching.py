import pytest

from conceptserve.core.errors import ModelError
from conceptserve.engines.base import RECOVERY_BATCHES, Batcher


def process_batch(batch):
    if "huge" in batch:
        raise MemoryError
    return list(batch)


def test_batcher_isolates_oversized_item_and_preserves_batch_size():
    batcher = Batcher(8, 1, (MemoryError,))
    assert batcher.run(process_batch, ["a", "b", "huge", "c"], type) == ["a", "b", ModelError, "c"]
    assert batcher.size == 8
    with pytest.raises(ModelError, match="no memory for even one"):
        batcher.run(process_batch, ["huge"])
    assert batcher.size == 8


def test_batcher_restores_batch_size_after_memory_error():
    batcher, capacity, batch_sizes = Batcher(8, 1, (MemoryError,)), 1, []

    def process_within_capacity(batch):
        if len(batch) > capacity:
            raise MemoryError
        batch_sizes.append(len(batch))
        return list(batch)

    assert batcher.run(process_within_capacity, range(8)) == list(range(8))
    assert batcher.size == 1
    capacity, items = 100, range(30 * RECOVERY_BATCHES)
    assert batcher.run(process_within_capacity, items) == list(items)
    assert max(batch_sizes) == batcher.size == 8
