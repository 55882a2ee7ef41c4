"""Turns tokens into text as they come."""

from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

_CONTEXT = 8  # tokens: the bytes of an unfinished character, and of a whole one before it


def _context(tokenizer: Tokenizer, tokens: Sequence[int]) -> list[int]:
    """Returns the last few tokens that give whole characters, for the decoder to look back at."""
    last = list(tokens[-_CONTEXT:])
    for end in range(len(last), 0, -1):
        for start in reversed(range(end)):
            text = tokenizer.decode(last[start:end])
            if text and not text.endswith("\N{REPLACEMENT CHARACTER}"):
                return last[start:end]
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
        self._stream = DecodeStream(_context(tokenizer, after), skip_special_tokens=True)

    def add(self, token: int) -> str:
        """Returns the text that a token makes certain, which may be empty."""
        self._undecoded.append(token)
        try:
            piece = self._stream.step(self._tokenizer, token) or ""
        except Exception:  # a stray byte has changed text that is given; there is no narrower class
            piece = self._tokenizer.decode(self._undecoded)
            self._stream = DecodeStream([token], skip_special_tokens=True)
        if piece:
            self._undecoded.clear()
        return self._give(piece, may_go_on=True)

    def finish(self) -> str:
        """Returns all that was held back."""
        rest, self._undecoded = self._tokenizer.decode(self._undecoded), []
        return self._give(rest, may_go_on=False)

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
