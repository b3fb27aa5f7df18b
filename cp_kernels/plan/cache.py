"""A cache for results whose size follows the input's, as a plan's follows the number of documents."""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from functools import _lru_cache_wrapper

_T = TypeVar("_T")

_FEWEST = 4  # results, however large: a model's layers may alternate between a few masks


def sized_cache(
    most: int, budget: int, bytes_of: Callable[..., int]
) -> Callable[[Callable[..., _T]], "_lru_cache_wrapper[_T]"]:
    """Return an `lru_cache` of `most` results that starts afresh when they exceed `budget` bytes.

    `bytes_of(result, *arguments)` estimates what an entry keeps alive.
    """

    def decorate(function: Callable[..., _T]) -> Any:
        sizes: list[int] = []

        @lru_cache(maxsize=most)
        @wraps(function)
        def cached(*arguments: Any, **keywords: Any) -> Any:
            result = function(*arguments, **keywords)
            size = bytes_of(result, *arguments, **keywords)
            if len(sizes) >= _FEWEST and sum(sizes) + size > budget:
                cached.cache_clear()
                sizes.clear()
            sizes.append(size)
            if len(sizes) > most:  # it is not known which entry went, so assume the smallest
                sizes.remove(min(sizes))
            return result

        cached.__wrapped__ = function
        return cached

    return decorate
