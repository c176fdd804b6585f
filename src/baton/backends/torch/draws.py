"""A step's draws as a table for the sampler. What penalties need stays on the device, and grows by a token a step."""

import hashlib
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from baton.backends.step import Draw, Span
from baton.backends.torch.transfers import upload

ONE = 2.0**40  # the likeliest token's weight. Weights are integers, whose sums are exact in any order
LARGE = 1e30  # keeps float32 arithmetic on users' numbers clear of infinities
_SEATS_AT_ONCE = 32
_MOST_ABSENT = 256  # sequences that are remembered while they sit out


class Setting(IntEnum):
    """A column of the table. SEAT, MASK and GIVEN are -1 where there is none."""

    TEMPERATURE = 0
    TOP_K = 1
    TOP_P = 2
    MIN_P = 3
    REPETITION = 4
    PRESENCE = 5
    FREQUENCY = 6
    BIASED = 7
    SEAT = 8  # the row of `counts` and `biases`
    MASK = 9  # the row of `masks`
    GIVEN = 10
    UNIFORM = 11


@dataclass(frozen=True)
class DrawTable:
    settings: Tensor  # float64 [draws, Setting]
    counts: Tensor  # int32 [seats, tokens]: twice a token's count in the output, plus one if it is in the prompt
    biases: Tensor  # float32 [seats, tokens]
    masks: Tensor  # int32 [masks, words]
    drafted: list[tuple[int, int]]  # a draw, and a token of its output that `counts` lacks

    def rows(self, start: int, end: int) -> "DrawTable":
        """With nothing left in `drafted`: if these draws have any, each gets a copy of its seat."""
        settings = self.settings[start:end]
        if not (drafted := [(row - start, token) for row, token in self.drafted if start <= row < end]):
            return replace(self, settings=settings, drafted=[])
        settings, seats = settings.clone(), settings[:, Setting.SEAT].long()
        settings[:, Setting.SEAT] = torch.where(seats < 0, -1, torch.arange(len(seats), device=seats.device))
        counts = self.counts[seats]
        _count(counts, *zip(*drafted, strict=True))
        return DrawTable(settings, counts, self.biases[seats], self.masks, [])


class _Stream:
    """What stays the same from one of a sequence's draws to the next."""

    __slots__ = ("choice", "counted", "packed", "sampling", "seat", "seated", "step")

    def __init__(self, draw: Draw, tokens: int) -> None:
        self.sampling, self.choice = (each := draw.sampling), draw.choice
        penalties = each.presence_penalty, each.frequency_penalty
        self.seated = bool(each.repetition_penalty != 1 or any(penalties) or each.logit_bias)
        self.seat, self.counted, self.step = -1, 0, 0
        cuts = each.top_k if each.top_k < tokens else 0, each.top_p, each.min_p
        numbers = each.temperature and _tame(each.temperature), *cuts, _tame(each.repetition_penalty), *penalties
        key = hashlib.blake2b(struct.pack("<QQ", each.seed % 2**64, draw.choice), digest_size=8).digest()
        self.packed = bytearray(struct.pack("11d", *numbers, bool(each.logit_bias), -1, -1, -1) + key)


class DrawTables:
    def __init__(self, tokens: int, device: torch.device) -> None:
        self._tokens, self._device = tokens, device
        self._streams: dict[int, _Stream] = {}
        self._step = 0
        self._counts = torch.zeros((1, tokens), dtype=torch.int32, device=device)
        self._biases = torch.zeros((1, tokens), dtype=torch.float32, device=device)
        self._no_masks = torch.zeros((1, -(-tokens // 32)), dtype=torch.int32, device=device)
        self._free = [0]

    def table(self, spans: Sequence[Span], draws: Sequence[Draw]) -> DrawTable:
        """`draws` are those of the spans, in order."""
        streams, drafted = self._streams_of(spans), []
        if any(each.seated for each in streams):
            seatless = [(each, draw) for each, draw in zip(streams, draws, strict=True) if each.seat < 0]
            self._seat({each: draw for each, draw in seatless if each.seated and draw.given is None}, streams)
            drafted = self._count_outputs(streams, draws)
        settings = np.frombuffer(bytearray().join([each.packed for each in streams])).reshape(-1, len(Setting))
        positions = np.array([draw.position for draw in draws], np.uint64)
        settings[:, Setting.UNIFORM] = _uniform(settings.view(np.uint64)[:, Setting.UNIFORM], positions)
        if given := [row for row, draw in enumerate(draws) if draw.given is not None]:
            settings[given, Setting.GIVEN] = [draws[row].given for row in given]
        masks = self._no_masks
        if masked := [(row, draw.mask) for row, draw in enumerate(draws) if draw.mask is not None]:
            words = np.zeros((len(masked), masks.shape[1]), np.int32)
            for index, (row, mask) in enumerate(masked):
                settings[row, Setting.MASK], words[index, : len(mask)] = index, mask[: words.shape[1]]
            masks = upload(words, self._device)
        return DrawTable(upload(settings, self._device), self._counts, self._biases, masks, drafted)

    def _streams_of(self, spans: Sequence[Span]) -> list[_Stream]:
        known, streams = self._streams, []
        for span in spans:
            for draw in span.draws:
                stream = known.get(span.sequence)
                if stream is None or stream.sampling is not draw.sampling or stream.choice != draw.choice:
                    stream = _Stream(draw, self._tokens)
                    if span.sequence >= 0:
                        known[span.sequence] = stream
                streams.append(stream)
        if len(known) > len(spans) + _MOST_ABSENT:
            self._forget_all_but(streams)
        return streams

    def _forget_all_but(self, streams: list[_Stream]) -> None:
        present = set(streams)
        self._streams = {sequence: each for sequence, each in self._streams.items() if each in present}
        self._free = list(set(range(len(self._counts))) - {each.seat for each in present})

    def _seat(self, newcomers: dict[_Stream, Draw], streams: list[_Stream]) -> None:
        if len(newcomers) > len(self._free):
            self._forget_all_but(streams)
        if (lacking := len(newcomers) - len(self._free)) > 0:
            more = lacking + -lacking % _SEATS_AT_ONCE
            self._free += range(len(self._counts), len(self._counts) + more)
            self._counts, self._biases = (
                torch.nn.functional.pad(each, (0, 0, 0, more)) for each in (self._counts, self._biases)
            )
        for stream, draw in newcomers.items():
            stream.seat = self._free.pop()
            struct.pack_into("d", stream.packed, 8 * Setting.SEAT, stream.seat)
            counts, prompt = self._counts[stream.seat].zero_(), np.array(draw.prompt, np.int64)
            counts.index_fill_(0, upload(prompt[(prompt >= 0) & (prompt < self._tokens)], self._device), 1)
            if stream.sampling.logit_bias:
                bias = {id: value for id, value in stream.sampling.logit_bias.items() if 0 <= id < self._tokens}
                values = upload(np.clip([*bias.values()], -LARGE, LARGE).astype(np.float32), self._device)
                self._biases[stream.seat].zero_()[upload(np.array([*bias], np.int64), self._device)] = values

    def _count_outputs(self, streams: list[_Stream], draws: Sequence[Draw]) -> list[tuple[int, int]]:
        """A sequence's first draw of a step has its real output. Later ones add a draft, which may be wrong."""
        self._step = step = self._step + 1
        seats: list[int] = []
        tokens: list[int] = []
        drafted: list[tuple[int, int]] = []
        for row, (stream, draw) in enumerate(zip(streams, draws, strict=True)):
            if stream.seat < 0 or draw.given is not None:
                continue
            if stream.step == step:
                drafted += [(row, token) for token in draw.output[stream.counted :]]
                continue
            for token in draw.output[stream.counted :]:
                tokens.append(token)
                seats.append(stream.seat)
            stream.step, stream.counted = step, len(draw.output)
        _count(self._counts, seats, tokens)
        return drafted


def _count(counts: Tensor, seats: Sequence[int], tokens: Sequence[int]) -> None:
    ids, width = np.array(tokens, np.int64), counts.shape[1]
    places = (np.array(seats, np.int64) * width + ids)[(ids >= 0) & (ids < width)]
    counts.view(-1).index_add_(0, upload(places, counts.device), counts.new_full((len(places),), 2))


def _tame(factor: float) -> float:
    return min(max(factor, 1 / LARGE), LARGE)


def _uniform(keys: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Number `position` of the SplitMix64 generator that starts at each key, in [0, 1)."""
    mixed = keys + (positions + 1) * 0x9E3779B97F4A7C15
    mixed = (mixed ^ (mixed >> 30)) * 0xBF58476D1CE4E5B9
    mixed = (mixed ^ (mixed >> 27)) * 0x94D049BB133111EB
    return np.ldexp((mixed ^ (mixed >> 31)) >> 11, -53)  # type: ignore[no-any-return]
