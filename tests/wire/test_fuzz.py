"""Seeded damage to messages gives a value or a `WireError`, and nothing else. FUZZ_ROUNDS=1000000 runs longer."""

import datetime
import decimal
import os
import random
import uuid
from collections import OrderedDict

import numpy as np
import pytest

from baton.request.commands import Command, Generate, KvLease, RemoteSend, Reply, UploadWeights
from baton.request.events import Logprob, Started, Tokens
from baton.request.generation import GuideSource, Request, Sampling
from baton.wire import Codec, WireError

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 5000))
GUIDE = GuideSource("grammar", "start: @part0", (GuideSource("regex", "a+"),))
REQUEST = Request(id="a", prompt=[1, 2, 70000], max_tokens=5, sampling=Sampling(logit_bias={3: 1.5}), guide=GUIDE)
CASES = {
    "commands": (
        Codec(list[Command]),
        [Generate(REQUEST), RemoteSend("b", [1], 0, KvLease("n", "s", ["x"], "f", 0, 1)), UploadWeights("c", 0, b"xy")],
    ),
    "replies": (Codec(list[Reply]), [Started("a", "e", "f", 1, 0), Tokens("a", [5], [Logprob(-1.0, [(5, -1.0)])])]),
    "arrays": (Codec(), [np.arange(100).reshape(4, 25), np.zeros(3, [("x", "<f4"), ("y", "S2")]), np.float16(2)]),
    "objects": (
        Codec(),
        [{1}, (2**70, 1j), OrderedDict(a=decimal.Decimal("1.5")), uuid.UUID(int=5), datetime.date.min, REQUEST],
    ),
}
# Headers that promise a huge array, map, string or extension, extreme numbers, and deep nesting.
HOSTILE = [bytes([code]) + b"\xff" * 4 for code in b"\xdd\xdf\xdb\xc6\xc9"] + [b"\xcf" + b"\xff" * 8, b"\x91" * 5000]


def damaged(frames: list[bytes], rng: random.Random) -> list[bytes]:
    header = bytearray(frames[0])
    for _ in range(rng.randint(1, 3)):
        at, other = rng.randrange(len(header) + 1), rng.randrange(len(header) + 1)
        new = rng.choice([b"", rng.randbytes(1), rng.randbytes(1), rng.choice(HOSTILE), header[other : other + 12]])
        header[at : at + rng.choice([0, 1, len(new), len(new)])] = new
    rest = frames[1:]
    return [bytes(header), *rng.choice([rest, rest, rest, [], rest * 2, [frame[:-1] for frame in rest]])]


@pytest.mark.parametrize("case", CASES)
def test_damage_gives_a_value_or_a_wire_error(case):
    (codec, value), rng, refused = CASES[case], random.Random(case), 0
    frames = [bytes(frame) for frame in codec.encode(value)]
    for _ in range(ROUNDS):
        try:
            codec.decode(damaged(frames, rng))
        except WireError:
            refused += 1
    assert 0 < refused < ROUNDS
