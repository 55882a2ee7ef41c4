"""The sizes that padded dims are compiled for."""

import bisect
import difflib
import operator
from collections.abc import Collection, Iterable, Mapping
from typing import SupportsIndex, TypeAlias

from maxjax.errors import ArgumentError, UsageError

BucketsLike: TypeAlias = bool | Mapping[str, Iterable[SupportsIndex] | SupportsIndex]

# Powers of two up to 128, and then also the sizes halfway between them.
_LADDER = sorted([2**power for power in range(63)] + [3 * 2**power for power in range(6, 61)])


class Buckets:
    """The ladder of each of a model's names.

    Attributes:
        chosen: The sizes that the user has set, by name.
    """

    def __init__(self, given: BucketsLike, names: Collection[str]) -> None:
        if not isinstance(given, bool | Mapping):
            raise UsageError(
                f"buckets must be True, False or a dict, got {type(given).__name__}.\n"
                'Give the sizes by name: buckets={"seq": [32, 128]}.'
            )
        self.chosen = {} if isinstance(given, bool) else sizes_by_name("buckets", given, names)
        self._ladders = {
            name: [*sizes, *(size for size in _LADDER if size > sizes[-1])]
            for name, sizes in self.chosen.items()
        }

    def bucket_of(self, name: str, size: int) -> int | None:
        """Returns the bucket of a size, or None if it is alone in it and needs no padding."""
        ladder = self._ladders.get(name, _LADDER)
        step = bisect.bisect_left(ladder, size)
        # 0 and 1 are always alone, so that decoding keeps its lowerings for one row.
        below = max(ladder[step - 1] if step else 0, 1)
        return ladder[step] if size > 1 and ladder[step] > below + 1 else None


def finer(size: int, bucket: int, halvings: int) -> int:
    """Returns a bucket on a ladder whose steps are so many halvings of `bucket`, to hold a size."""
    step = max(bucket >> halvings, 1)
    return min(-(-size // step) * step, bucket)


def sizes_by_name(
    argument: str,
    given: Mapping[str, Iterable[SupportsIndex] | SupportsIndex],
    names: Collection[str],
) -> dict[str, list[int]]:
    """Returns a user's sizes for some of a model's names, each list sorted."""
    checked = {}
    for name, sizes in ((str(name), sizes) for name, sizes in given.items()):
        if name not in names:
            near = difflib.get_close_matches(name, names, n=1)
            known = f"the model's dims are {', '.join(names)}" if names else "no dim has a name"
            raise ArgumentError(
                f"{argument} names {name!r}, but {known}." + (f"\nUse {near[0]!r}." if near else "")
            )
        is_several = isinstance(sizes, Iterable) and getattr(sizes, "ndim", None) != 0
        items = sizes if is_several else [sizes]
        checked[name] = sorted({_size(argument, name, size) for size in items})  # type: ignore
        if not checked[name]:
            raise ArgumentError(f"{argument} gives {name} no sizes.")
    return checked


def _size(argument: str, name: str, size: object) -> int:
    is_integer = isinstance(size, SupportsIndex) and not isinstance(size, bool)
    if not (is_integer and 0 < (number := operator.index(size)) < 2**31):  # type: ignore[arg-type]
        raise ArgumentError(
            f"{argument} gives {name} the size {size!r}, which is no int from 1 to 2**31 - 1."
        )
    return number
