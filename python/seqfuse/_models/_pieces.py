"""From tokens that come one at a time to pieces of text."""

from collections.abc import Callable, Sequence

_REPLACEMENT = "\ufffd"  # What a character decodes as until all its bytes have come.
_LONGEST_CONTEXT = 8


class Pieces:
    """The text that follows ``context``, up to the first of the stop strings.

    A token's text depends on those before it: a word has a space in front only after another.
    So new tokens are decoded together with the last that gave text, which is then cut off.
    """

    def __init__(
        self, decode: Callable[[Sequence[int]], str], context: list[int], stops: list[str]
    ) -> None:
        self._decode = decode
        self._stops = stops
        self._new: list[int] = []  # They have given no text yet.
        self._held = ""  # It may be the start of a stop string.
        self._last: list[int] = []
        self._last_text = ""
        self.has_stopped = False
        for count in range(1, _LONGEST_CONTEXT + 1):  # Back to the start of a character.
            self._last, self._last_text = context[-count:], decode(context[-count:])
            if self._last_text[:1] not in ("", _REPLACEMENT):
                break

    def add(self, token: int) -> str:
        """The text that is now certain, which may be empty."""
        self._new.append(token)
        fresh = self._fresh_text()
        if not fresh or fresh.endswith(_REPLACEMENT):
            return ""
        self._last, self._last_text, self._new = self._new, self._decode(self._new), []
        text = self._before_any_stop(self._held + fresh)
        certain = len(text) if self.has_stopped else self._start_of_possible_stop(text)
        self._held = text[certain:]
        return text[:certain]

    def finish(self) -> str:
        """The rest, once there are no more tokens."""
        return self._before_any_stop(self._held + self._fresh_text())

    def _fresh_text(self) -> str:
        if self.has_stopped or not self._new:
            return ""
        return self._decode(self._last + self._new)[len(self._last_text) :]

    def _before_any_stop(self, text: str) -> str:
        starts = [text.index(stop) for stop in self._stops if stop in text]
        self.has_stopped |= bool(starts)
        return text[: min(starts, default=len(text))]

    def _start_of_possible_stop(self, text: str) -> int:
        starts = range(len(text) if self._stops else 0)
        possible = (i for i in starts if any(stop.startswith(text[i:]) for stop in self._stops))
        return next(possible, len(text))
