"""Turns tokens into text as they come."""

from collections.abc import Sequence

from tokenizers import Tokenizer

_CONTEXT = 8  # tokens: the bytes of an unfinished character, and of a whole one before it
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


def _context(tokenizer: Tokenizer, tokens: Sequence[int]) -> list[int]:
    """Returns the last few tokens that give whole characters, for the decoder to look back at."""
    last = list(tokens[-_CONTEXT:])
    for end in range(len(last), 0, -1):
        for start in reversed(range(end)):
            own = last[start:end]
            # A lone space decodes to nothing, as a special token does, but not the second time.
            if tokenizer.decode(own * 2) and not tokenizer.decode(own).endswith(_UNFINISHED):
                return own
    return []


class TextStream:
    """Gives the text of each new token, once that is certain.

    It holds back the bytes of an unfinished character, and what may be the start of a stop string.

    Args:
        after: The tokens that the text follows. Some tokenizers drop a space at the very start.
        stop: The text ends before the first of these strings.

    Attributes:
        text: All that it has given.
        has_stopped: Whether it has met a stop string.
    """

    def __init__(
        self, tokenizer: Tokenizer, after: Sequence[int] = (), stop: Sequence[str] = ()
    ) -> None:
        self._tokenizer, self._stops = tokenizer, stop
        self.text, self.has_stopped = "", False
        self._undecoded: list[int] = []
        self._unsure = ""
        self._before = _context(tokenizer, after)

    def add(self, token: int) -> str:
        """Returns the text that a token makes certain, which may be empty."""
        self._undecoded.append(token)
        if not (piece := self._decoded()) or piece.endswith(_UNFINISHED):
            return ""
        self._before, self._undecoded = self._undecoded, []
        return self._give(piece, may_go_on=True)

    def finish(self) -> str:
        """Returns all that was held back."""
        rest, self._undecoded = self._decoded(), []
        return self._give(rest, may_go_on=False)

    def _decoded(self) -> str:
        decode = self._tokenizer.decode
        before, whole = decode(self._before), decode(self._before + self._undecoded)
        # With SentencePiece a stray byte spoils the bytes before it, which are given already.
        return whole[len(before) :] if whole.startswith(before) else decode(self._undecoded)

    def _give(self, piece: str, may_go_on: bool) -> str:
        if self.has_stopped:
            return ""
        text = self._unsure + piece
        ends = [text.index(stop) for stop in self._stops if stop in text]
        self.has_stopped = bool(ends)
        if may_go_on and not ends:
            ends = [i for i in range(len(text)) if any(x.startswith(text[i:]) for x in self._stops)]
        end = min(ends, default=len(text))
        self.text, self._unsure = self.text + text[:end], text[end:]
        return text[:end]
