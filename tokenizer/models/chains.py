"""Hash tables as two flat arrays, which load from the cache in no time. A dict would have to be built anew."""

from array import array
from collections.abc import Iterable

END = 2**30 - 1


def bucket_count(items: int) -> int:
    return items * 3 // 2 | 1


def link(buckets: Iterable[int], count: int) -> tuple[array, array]:
    """`latest[bucket]` is the last item in a bucket, and `earlier[item]` the one before it, or END."""
    latest, earlier = array("I", [END]) * count, array("I")
    for item, bucket in enumerate(buckets):
        earlier.append(latest[bucket])
        latest[bucket] = item
    return latest, earlier
