"""Finds the KV caches that a host may keep in its own way, because only the `llama::` operators ever see them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from runner.program.method import Method, Place, TensorSpec, Use

# For each operator, the arguments that it writes as a cache, and the two that it reads as keys and as values.
_WRITTEN = {"llama::update_cache": (1,), "llama::update_cache_with_indices": (1,), "llama::sdpa_with_kv_cache": (3, 4)}
_ATTENDED = {"llama::custom_sdpa": (1, 2), "llama::sdpa_with_kv_cache": (3, 4)}


class Cache(NamedTuple):
    place: Place
    shape: tuple[int, ...]  # [1, length, heads, head_dim]
    holds_keys: bool


def cache_operands(method: Method) -> list[TensorSpec]:
    """The caches that `llama::` operators write to, in call order."""
    return [use.spec for use in method.uses if _writes(use)]


def private_caches(methods: Sequence[Method]) -> list[Cache]:
    """The float32 caches of methods that share their planned memory. None at all if anything else uses one."""
    uses = [use for method in methods for use in method.uses]
    written = {use.place for use in uses if _writes(use) and _is_plain(use.spec)}
    caches = {
        use.place: Cache(use.place, use.spec.shape, use.argument == _ATTENDED[use.operator][0])
        for use in uses
        if use.place in written and _attends(use)
    }
    others = {use.place for use in uses if not _is_own_use(use, caches.get(use.place))}
    return [] if any(_covers(cache, place) for cache in caches.values() for place in others) else list(caches.values())


def _writes(use: Use) -> bool:
    return use.argument in _WRITTEN.get(use.operator, ())


def _attends(use: Use) -> bool:
    return use.argument in _ATTENDED.get(use.operator, ())


def _is_plain(spec: TensorSpec) -> bool:
    """A narrower cache is small already, and one with stored contents would lose them."""
    fixed = not (spec.dynamic or spec.initialised)
    return fixed and spec.dtype == "float32" and len(spec.shape) == 4 and spec.shape[0] == 1 and min(spec.shape) > 0


def _is_own_use(use: Use, cache: Cache | None) -> bool:
    if cache is None or use.spec.shape != cache.shape or not _is_plain(use.spec):
        return False
    return (use.argument == _ATTENDED[use.operator][0]) == cache.holds_keys if _attends(use) else _writes(use)


def _covers(cache: Cache, place: Place) -> bool:
    return place.buffer == cache.place.buffer and 0 <= place.offset - cache.place.offset < 4 * math.prod(cache.shape)
