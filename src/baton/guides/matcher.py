"""A compiled guide at one position. llguidance reports errors as a mask that allows only EOS; here they raise."""

import re
from collections import deque
from collections.abc import Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from baton.guides.budget import Account
from baton.guides.vocabulary import Vocabulary
from baton.request.errors import InvalidRequest

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLParserLimits

_KEPT_MASKS = 32  # more than a draft is long

Mask = NDArray[np.int32]

_REWORDED = {
    r"NoExtensionBias": "no text matches it",
    r"<non-verbose/>": "",
}


def _limits() -> "LLParserLimits":
    """Wider than llguidance's own, which a thousand tools or 2,000 properties break. Time is bounded elsewhere."""
    from llguidance import LLParserLimits

    return LLParserLimits(
        max_items_in_row=20_000,
        step_max_items=200_000,
        initial_lexer_fuel=5_000_000,
        step_lexer_fuel=1_000_000,
        verbose_errors=False,
    )


class Matcher:
    """Its state depends only on the source and the ids so far, whether they were stepped, replayed or rolled back to.

    llguidance is told of new ids only when the next mask is needed, so all the time that a guide takes is spent there.
    """

    def __init__(self, start: "LLMatcher", vocabulary: Vocabulary, mask: Mask | None = None) -> None:
        self._start = start  # shared, and never advanced
        self._vocabulary = vocabulary
        self._token_ids: list[int] = []
        self._text_length = 0  # how many of them come before EOS
        self._parser: LLMatcher | None = None
        self._consumed = 0  # how many ids the parser has had
        self._agreed = 0  # how many of those are still the first of `_token_ids`
        self._mask = mask
        self._behind: deque[Mask] = deque(maxlen=_KEPT_MASKS)  # of the positions just before this one
        self._undone: list[tuple[int, Mask | None]] = []  # each token that was rolled back, and the mask after it
        self._account: Account | None = None
        self._waiting = False
        self._failure: str | None = None

    @classmethod
    def compile(cls, grammar: str, vocabulary: Vocabulary) -> "Matcher":
        from llguidance import LLMatcher

        start = LLMatcher(vocabulary.for_llguidance, grammar, log_level=0, limits=_limits())
        mask = _mask_of(start, vocabulary)  # some faults show only now
        if problem := start.get_error() or "; ".join(start.get_grammar_warnings()):
            raise InvalidRequest(_reworded(problem))
        return cls(start, vocabulary, mask)

    def copy(self) -> "Matcher":
        twin = Matcher(self._start, self._vocabulary, self._mask)
        twin._token_ids, twin._text_length = list(self._token_ids), self._text_length
        if self._parser is not None:
            twin._parser, twin._consumed, twin._agreed = self._parser.deep_copy(), self._consumed, self._agreed
        return twin

    def starting_here(self) -> "Matcher":
        """One that takes the ids so far for part of the prompt."""
        mask = self.mask()
        return Matcher(self._caught_up().deep_copy(), self._vocabulary, mask)

    def charging(self, account: Account) -> "Matcher":
        self._account = account
        return self

    @property
    def position(self) -> int:
        """How many ids it has seen."""
        return len(self._token_ids)

    @property
    def ended(self) -> bool:
        """EOS has come; from then on only EOS is allowed."""
        return self.position > self._text_length

    @property
    def is_complete(self) -> bool:
        return self.ended or self._caught_up().is_accepting()

    def ready(self) -> bool:
        """Whether `mask` will cost nothing. It is computed now if the step has time, and else in a later one."""
        if self._mask is None and self._account and not self._account.step.has_time and self._failure is None:
            if not self._waiting:
                self._waiting = True
                self._account.step.put_off(self._account.owner, self._compute_mask)
            return False
        self.mask()
        return True

    def mask(self) -> Mask:
        """Bit t % 32 of word t // 32 allows token t. The array is read-only, and at least one bit is set."""
        if self._mask is None:
            self._compute_mask()
        if self._mask is None:
            raise InvalidRequest(self._failure or "")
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

    def advance(self, token_id: int) -> None:
        """A token that is not allowed raises, and changes nothing."""
        if not self.allows(token_id):
            raise InvalidRequest(f"the guide does not allow token {token_id} here")
        self._text_length += not (token_id in self._vocabulary.eos_ids and self.is_complete)
        self._behind.append(self.mask())
        self._token_ids.append(token_id)
        if self._undone and self._undone[-1][0] == token_id:
            self._mask = self._undone.pop()[1]
        else:
            self._mask, self._undone = None, []

    def rollback(self, count: int) -> None:
        """Forgets the last `count` ids, EOS included. The masks on the way are kept, for a draft that comes true."""
        if not 0 <= count <= self.position:
            raise ValueError(f"cannot roll back {count} of {self.position} tokens")
        for _ in range(count):
            self._undone.append((self._token_ids.pop(), self._mask))
            self._mask, self._failure = self._behind.pop() if self._behind else None, None
        self._text_length = min(self._text_length, self.position)
        self._agreed = min(self._agreed, self.position)

    def replay(self, token_ids: Sequence[int]) -> None:
        """Like `advance` for each, without computing their masks. After an error the matcher is spent."""
        text = len(token_ids)
        while text and token_ids[text - 1] in self._vocabulary.eos_ids:
            text -= 1
        if text:
            known = not self.ended and min(token_ids) >= 0 and max(token_ids) < len(self._vocabulary.tokens)
            self._token_ids += token_ids[:text]
            self._text_length, self._mask, self._undone = self.position, None, []
            self._behind.clear()
            if not known or self._caught_up().is_error():
                raise InvalidRequest("the tokens generated so far do not follow the guide")
        for token_id in token_ids[text:]:
            self.advance(token_id)

    def _caught_up(self) -> "LLMatcher":
        parser, surplus = self._parser, self._consumed - self._agreed
        if parser is None or (surplus and not parser.rollback(surplus)):  # it cannot, in a grammar with `max_tokens`
            parser, self._agreed = self._start.deep_copy(), 0
        if self._agreed < self._text_length:
            parser.consume_tokens(self._token_ids[self._agreed : self._text_length])
        self._parser, self._consumed, self._agreed = parser, self._text_length, self._text_length
        return parser

    def _compute_mask(self) -> None:
        """Leaves a mask or a failure."""
        self._waiting = False
        if self._mask is not None or self._failure is not None:
            return
        if self.ended:
            bits = np.zeros(_words(self._vocabulary) * 32, np.bool_)
            bits[self._vocabulary.eos_ids] = True
            self._mask = np.frombuffer(np.packbits(bits, bitorder="little").tobytes(), np.int32)
            return
        try:
            with self._account.charged() if self._account else nullcontext():
                mask = _mask_of(parser := self._caught_up(), self._vocabulary)
        except InvalidRequest as error:
            self._failure = error.message
            return
        if parser.is_error():
            self._failure = f"the guide cannot go on: {_reworded(parser.get_error())}"
        else:
            self._mask = mask


def _words(vocabulary: Vocabulary) -> int:
    return (len(vocabulary.tokens) + 31) // 32


def _mask_of(parser: "LLMatcher", vocabulary: Vocabulary) -> Mask:
    return np.frombuffer(parser.compute_bitmask(), np.int32, _words(vocabulary))


def _reworded(message: str) -> str:
    for theirs, ours in _REWORDED.items():
        message = re.sub(theirs, ours, message)
    return " ".join(message.split())[:500]
