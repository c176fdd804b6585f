"""Stop strings over text that arrives in pieces."""

from collections.abc import Sequence


class StopStrings:
    """Holds back text for as long as it may be the beginning of a stop string, so that none leaks."""

    def __init__(self, stops: Sequence[str], keep_match: bool = False) -> None:
        self.match: str | None = None
        self._stops = stops
        self._keep_match = keep_match
        self._first_characters = frozenset(stop[0] for stop in stops)
        self._held = ""

    def feed(self, piece: str) -> str:
        """Return the text that is now certain. Once `match` is set, the text has ended."""
        if not self._held and self._first_characters.isdisjoint(piece):
            return piece
        text, self._held = self._held + piece, ""
        # The first to be completed wins, as it would if the text came one character at a time.
        ends = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if ends:
            end, start = min(ends)
            self.match = text[start:end]
            return text[: end if self._keep_match else start]
        for start, character in enumerate(text):
            if character in self._first_characters and any(stop.startswith(text[start:]) for stop in self._stops):
                self._held = text[start:]
                return text[:start]
        return text

    def finish(self) -> str:
        """Give up what was held, because the text ended for another reason."""
        held, self._held = self._held, ""
        return held
