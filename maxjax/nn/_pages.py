"""Decides which page of a pool holds what. It keeps numbers alone, and no array."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

_ByTokens: TypeAlias = dict[tuple[int, ...], "Page"]


@dataclass(eq=False, slots=True)
class Page:
    """One use of a page, from when it is taken until it is given to other tokens.

    Attributes:
        tokens: What it holds, once that is recorded.
        siblings: The recorded pages that follow the same tokens as it does, itself included.
        following: The recorded pages that go on from it.
    """

    number: int
    holders: int = 1
    tokens: tuple[int, ...] = ()
    siblings: _ByTokens | None = None
    following: _ByTokens = field(default_factory=dict)


class PageAllocator:
    """Lends pages to sequences, and finds those that hold the start of a sequence already.

    A page that is recorded stays findable after its release, until it is needed for something else.
    A sequence holds all the pages before its last, so none is reused before those that follow it.
    """

    def __init__(self, count: int, size: int) -> None:
        self.count, self.size = count, size
        self._blank = list(reversed(range(count)))
        self._idle = collections.OrderedDict[Page, None]()  # the least recently released first
        self._first_pages: _ByTokens = {}

    @property
    def free(self) -> int:
        """How many pages no sequence holds."""
        return len(self._blank) + len(self._idle)

    def pages_for(self, positions: int) -> int:
        return -(-positions // self.size)

    def grow(self, pages: list[Page], positions: int) -> bool:
        """Adds to a sequence's pages until they hold some positions, or adds none if it cannot."""
        if (missing := self.pages_for(positions) - len(pages)) > self.free:
            return False
        for _ in range(missing):
            if not self._blank:
                oldest, _ = self._idle.popitem(last=False)
                self._blank.append(_forgotten(oldest).number)
            pages.append(Page(self._blank.pop()))
        return True

    def release(self, pages: list[Page]) -> None:
        """Takes back all of a sequence's pages, and empties the list. It does not clear them."""
        while pages:
            page = pages.pop()
            page.holders -= 1
            if page.holders == 0 and page.siblings is None:
                self._blank.append(page.number)
            elif page.holders == 0:
                self._idle[page] = None

    def record(self, pages: list[Page], index: int, tokens: Sequence[int]) -> None:
        """Notes the tokens of a sequence's page, to which it will add no more.

        If another page has them already, after the same tokens, the sequence gets that one instead.
        """
        siblings, page = pages[index - 1].following if index else self._first_pages, pages[index]
        if (known := siblings.setdefault(tuple(tokens), page)) is page:
            page.tokens, page.siblings = tuple(tokens), siblings
        else:
            pages[index] = self._hold(known)
            self.release([page])

    def find(self, tokens: Sequence[int]) -> tuple[list[Page], int]:
        """Returns pages, now held, that have the start of some tokens, and how many those have."""
        pages: list[Page] = []
        siblings, done = self._first_pages, 0
        while len(tokens) - done >= self.size:
            if (page := siblings.get(tuple(tokens[done : done + self.size]))) is None:
                break
            pages.append(self._hold(page))
            siblings, done = page.following, done + self.size
        # The sequence will write into a page that it fills in part, so nothing else may need that.
        rest = tokens[done : done + self.size]
        ends = [x for x in siblings.values() if not (x.holders or x.following)]
        best = max(ends, key=lambda page: _shared_length(page.tokens, rest), default=None)
        if best and 2 * (shared := _shared_length(best.tokens, rest)) >= len(best.tokens):
            return [*pages, _forgotten(self._hold(best))], done + shared
        return pages, done

    def _hold(self, page: Page) -> Page:
        self._idle.pop(page, None)
        page.holders += 1
        return page


def _forgotten(page: Page) -> Page:
    assert page.siblings is not None and not page.following
    del page.siblings[page.tokens]
    page.tokens, page.siblings = (), None
    return page


def _shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    unequal = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(unequal, min(len(first), len(second)))
