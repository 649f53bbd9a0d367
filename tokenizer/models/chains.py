"""Hash tables as two flat arrays, which load from the cache in no time. A dict would have to be built anew.

`latest[key % len(latest)]` is the last item in a key's bucket, and `earlier[item]` the one before it, or END.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np

END = 2**30 - 1
PAIR = 0x9E3779B1  # the key of two ids is left * PAIR + right


def link(keys: "np.ndarray") -> tuple["np.ndarray", "np.ndarray"]:
    """The `latest` and `earlier` of items whose keys these are."""
    import numpy as np

    count = len(keys) * 3 // 2 | 1
    ordered = np.sort((keys % count).astype(np.int64) << 32 | np.arange(len(keys)))
    buckets, items = ordered >> 32, ordered.astype(np.int32)
    latest, earlier = np.full(count, END, np.int32), np.full(len(keys), END, np.int32)
    last_in_bucket = np.flatnonzero(np.diff(buckets, append=-1))
    latest[buckets[last_in_bucket]] = items[last_in_bucket]
    shared = np.flatnonzero(buckets[1:] == buckets[:-1])
    earlier[items[shared + 1]] = items[shared]
    return latest, earlier


def find_all(wanted: "np.ndarray", keys: "np.ndarray", latest: "np.ndarray", earlier: "np.ndarray") -> "np.ndarray":
    """For each wanted key, the last item that has it, or END."""
    items = latest.take((wanted % len(latest)).view("int64"))
    unsure = (items != END).nonzero()[0]
    while unsure.size:
        unsure = unsure[keys.take(items.take(unsure)) != wanted.take(unsure)]
        items[unsure] = before = earlier.take(items.take(unsure))
        unsure = unsure[before != END]
    return items
