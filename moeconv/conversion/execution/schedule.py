"""Decides which rank takes which work items, and in which order."""

from itertools import zip_longest

from moeconv.conversion.planning.work import WorkItem

_LANES = 16  # the places in the output that are written at the same time


def divide(items: list[WorkItem], count: int) -> list[list[WorkItem]]:
    """Divide the items into `count` runs of neighbours, which read about equally many bytes."""
    total = max(sum(item.size for item in items), 1)
    shares: list[list[WorkItem]] = [[] for _ in range(count)]
    start = 0
    for item in items:
        # An item goes to the share in which its middle byte lies.
        index = (2 * start + item.size) * count // (2 * total)
        shares[min(index, count - 1)].append(item)
        start += item.size
    return shares


def in_working_order(items: list[WorkItem], downloading: bool) -> list[WorkItem]:
    """Go shard by shard while the shards arrive. Otherwise work in several places, since writes to one file queue."""
    if downloading:
        return sorted(items, key=lambda item: item.shards[-1])
    return [item for turn in zip_longest(*divide(items, _LANES)) for item in turn if item is not None]
