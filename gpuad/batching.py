"""Splitting a sequence into consecutive batches."""


def get_batch_slices(item_count: int, batch_size: int) -> list[slice]:
    """Return slices of at most `batch_size` items that cover `item_count` items.

    No slice ends past `item_count`, since the array API leaves that undefined.
    """
    starts = range(0, item_count, batch_size)
    return [slice(start, min(start + batch_size, item_count)) for start in starts]
