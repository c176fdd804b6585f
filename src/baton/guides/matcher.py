"""A compiled guide at one position. llguidance reports errors as a mask that allows only EOS; here they raise."""

import re
import time
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from baton.guides.vocabulary import Vocabulary
from baton.request.errors import InvalidRequest

if TYPE_CHECKING:
    from llguidance import LLMatcher

# Masks are computed on the step loop. A guide may take this much CPU time a token, plus a reserve that refills.
SECONDS_PER_MASK = 0.02
RESERVE_SECONDS = 1.0
_KEPT_MASKS = 16  # more than a draft is long

Mask = NDArray[np.int32]

_REWORDED = {
    r"Unimplemented keys: \[(.*)\]": r"these keywords cannot be enforced: \1",
    r"oneOf constraints are not supported.*": "oneOf can be enforced only if its branches are disjoint; try anyOf",
    r"Unknown format": "this format cannot be enforced",
    r"Resource ('.*') is not present.*": r"$ref \1 points outside the schema",
    r"NoExtensionBias": "no text matches it",
    r"<non-verbose/>": "",
}


class Matcher:
    """Its state depends only on the source and the ids so far, whether they were stepped or replayed."""

    def __init__(self, matcher: "LLMatcher", vocabulary: Vocabulary) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._start = matcher  # never advanced once it has a copy
        self._token_ids: list[int] = []
        self._mask: Mask | None = None
        self._behind: deque[Mask] = deque(maxlen=_KEPT_MASKS)  # of the positions just before this one
        self._undone: list[tuple[int, Mask | None]] = []  # each token that was rolled back, and the mask after it
        self._reserve: float | None = None
        self.ended = False  # EOS has come; from then on only EOS is allowed

    @classmethod
    def compile(cls, grammar: str, vocabulary: Vocabulary) -> "Matcher":
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(vocabulary.for_llguidance, grammar, log_level=0, limits=limits)
        compiled = cls(matcher, vocabulary)
        compiled._mask = compiled._compute_mask()  # some faults show only now
        if problem := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
            raise InvalidRequest(_reworded(problem))
        return compiled

    def copy(self) -> "Matcher":
        twin = Matcher(self._matcher.deep_copy(), self._vocabulary)
        twin._start, twin._token_ids = self._start, list(self._token_ids)
        twin._mask, twin.ended = self._mask, self.ended
        return twin

    @property
    def position(self) -> int:
        """How many ids it has seen."""
        return len(self._token_ids)

    def limit_time(self) -> "Matcher":
        """From now on, raise once masks are persistently slow, as those of an ambiguous grammar become."""
        self._reserve = RESERVE_SECONDS
        return self

    def mask(self) -> Mask:
        """Bit t % 32 of word t // 32 allows token t. The array is read-only, and at least one bit is set."""
        if self._mask is None:
            start = time.thread_time()
            mask = self._compute_mask()
            self._raise_if_failed()
            self._charge(time.thread_time() - start)
            self._mask = mask
        return self._mask

    def allows(self, token_id: int) -> bool:
        return 0 <= token_id < len(self._vocabulary.tokens) and bool(self.mask()[token_id // 32] >> token_id % 32 & 1)

    def forced(self) -> int | None:
        """The next token, if the mask allows exactly one."""
        mask = self.mask()
        if np.count_nonzero(mask) != 1:
            return None
        index = int(mask.nonzero()[0][0])
        word = int(mask[index]) & 0xFFFFFFFF
        return index * 32 + word.bit_length() - 1 if word.bit_count() == 1 else None

    @property
    def is_complete(self) -> bool:
        return self.ended or self._matcher.is_accepting()

    def advance(self, token_id: int) -> None:
        """A token that is not allowed raises, and changes nothing."""
        if not self.allows(token_id):
            raise InvalidRequest(f"the guide does not allow token {token_id} here")
        before = self.mask()
        if token_id in self._vocabulary.eos_ids and self.is_complete:
            self.ended = True
        else:
            self._matcher.consume_token(token_id)
            self._raise_if_failed()
        self._token_ids.append(token_id)
        self._behind.append(before)
        if self._undone and self._undone[-1][0] == token_id:
            self._mask = self._undone.pop()[1]
        else:
            self._mask, self._undone = None, []

    def rollback(self, count: int) -> None:
        """Forgets the last `count` ids, EOS included. The masks on the way are kept, for a draft that comes true."""
        if not 0 <= count <= self.position:
            raise ValueError(f"cannot roll back {count} of {self.position} tokens")
        consumed = self._text_length(self._token_ids)
        for _ in range(count):
            self._undone.append((self._token_ids.pop(), self._mask))
            self._mask = self._behind.pop() if self._behind else None
        self.ended = self.position > consumed
        if self.position < consumed and not self._matcher.rollback(consumed - self.position):
            self._matcher = self._start.deep_copy()  # llguidance cannot go back in a grammar with `max_tokens`
            self._matcher.consume_tokens(self._token_ids)

    def replay(self, token_ids: Sequence[int]) -> None:
        """Like `advance` for each, without computing their masks. After an error the matcher is spent."""
        if text := self._text_length(token_ids):
            known = min(token_ids) >= 0 and max(token_ids) < len(self._vocabulary.tokens)
            if not (known and self._matcher.consume_tokens(list(token_ids[:text]))):
                raise InvalidRequest("the tokens generated so far do not follow the guide")
            self._token_ids += token_ids[:text]
            self._mask, self._undone = None, []
            self._behind.clear()
        for token_id in token_ids[text:]:
            self.advance(token_id)

    def _text_length(self, token_ids: Sequence[int]) -> int:
        """llguidance never sees the EOS tokens at the end."""
        length = len(token_ids)
        while length and token_ids[length - 1] in self._vocabulary.eos_ids:
            length -= 1
        return length

    def _compute_mask(self) -> Mask:
        words = (len(self._vocabulary.tokens) + 31) // 32
        if not self.ended:
            return np.frombuffer(self._matcher.compute_bitmask(), np.int32, words)
        bits = np.zeros(words * 32, np.bool_)
        bits[self._vocabulary.eos_ids] = True
        return np.frombuffer(np.packbits(bits, bitorder="little").tobytes(), np.int32)

    def _charge(self, seconds: float) -> None:
        if self._reserve is not None:
            self._reserve = min(RESERVE_SECONDS, self._reserve + SECONDS_PER_MASK - seconds)
            if self._reserve < 0:
                limit = f"{SECONDS_PER_MASK * 1000:g} ms a token"
                raise InvalidRequest(f"the guide cannot go on: it takes more than {limit}; is the grammar ambiguous?")

    def _raise_if_failed(self) -> None:
        if self._matcher.is_error():
            raise InvalidRequest(f"the guide cannot go on: {_reworded(self._matcher.get_error())}")


def _reworded(message: str) -> str:
    for theirs, ours in _REWORDED.items():
        message = re.sub(theirs, ours, message)
    return " ".join(message.split())[:500]
