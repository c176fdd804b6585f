import collections
import datetime
import decimal
import enum
import random
import re
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from baton.request.events import Logprob, Tokens
from baton.wire import Boxed, Codec, WireError, decode, encode, register


class Colour(enum.IntEnum):
    RED = 1


class Record(msgspec.Struct, tag=True):
    name: str
    data: np.ndarray
    extra: Boxed | None = None


def carried(value, **options):
    """Through frames that share nothing with the value, as a socket would deliver them."""
    return decode([bytearray(frame) for frame in encode(value, **options)])


def assert_same(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, np.ndarray | np.generic):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        assert got.tolist() == expected.tolist() if expected.dtype.hasobject else got.tobytes() == expected.tobytes()
    elif isinstance(expected, dict):
        assert_same(list(got.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    else:
        assert got == expected


KEYS = st.none() | st.booleans() | st.integers() | st.text() | st.binary() | st.tuples(st.integers(), st.text())
ARRAYS = hnp.arrays(hnp.scalar_dtypes(), hnp.array_shapes(min_dims=0, min_side=0, max_side=6))
VALUES = st.recursive(
    KEYS | st.floats(allow_nan=False) | ARRAYS | ARRAYS.map(np.transpose) | st.frozensets(KEYS, max_size=3),
    lambda inner: st.lists(inner, max_size=4) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=8,
)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(VALUES, st.sampled_from([0, 16, 256]))
def test_any_value_comes_back_as_it_was(value, inline_bytes):
    assert_same(carried(value, inline_bytes=inline_bytes), value)


@pytest.mark.parametrize(
    "value",
    [
        np.arange(600).astype(ml_dtypes.bfloat16).reshape(20, 30)[::2, 1::3],
        np.arange(6).astype(ml_dtypes.float8_e4m3fn),
        ml_dtypes.bfloat16(1.5),
        np.float64(2.5),
        np.str_("é"),
        np.str_(""),
        np.bool_(True),
        np.arange(400)[::-1],
        np.arange(4)[::5],
        np.broadcast_to(np.float32(1), (300,)),
        np.array(["a", "bcd"]),
        np.array(["a", "bcd"], dtype=np.dtypes.StringDType()),
        np.array([{"a": 1}, None, (1, 2)], dtype=object),
        np.ones(40, dtype=[("x", ">i4"), ("y", "f8", (2,))]),
        np.dtype("float16"),
        {"big": -(2**200), "edge": [2**64 - 1, 2**64, -(2**63), -(2**63) - 1], "z": 1 + 2j, "b": bytearray(b"ab")},
        collections.OrderedDict(b=1, a={2}),
        [datetime.datetime(2020, 1, 2, 3), datetime.date(2020, 1, 2), datetime.timedelta(1.5), decimal.Decimal("1.10")],
        [uuid.UUID(int=7), Colour.RED],
        Tokens("id", [1, 2], [Logprob(-0.5, [(1, -0.5)])]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_awkward_values(value):
    assert_same(carried(value), value)


def test_small_arrays_are_inline_and_large_ones_are_not_copied():
    assert len(encode(np.zeros(255, np.uint8))) == 1
    assert len(encode(np.zeros(255, np.uint8), inline_bytes=8)) == 2
    assert len(encode(np.zeros(256, np.uint8), inline_bytes=257)) == 1
    for large in (np.zeros(256, np.uint8), np.zeros((64, 64), ml_dtypes.bfloat16)):
        header, frame = encode({"x": large})
        assert np.shares_memory(np.frombuffer(frame, np.uint8), large)
        assert np.shares_memory(decode([header, frame])["x"], large)
    assert carried(np.zeros(2)).flags.writeable


def test_a_misaligned_frame_gives_an_aligned_array():
    header, frame = encode(np.arange(100.0))
    array = decode([header, memoryview(bytearray(b"\0" + frame))[1:]])
    assert array.flags.aligned
    assert array.tolist() == list(range(100))


def test_threads_share_a_codec_without_mixing_frames():
    class Slow:
        """Its hooks let other threads in, half-way through a message."""

    register(Slow, lambda _: np.ones(50_000).sum().item(), lambda _: np.ones(50_000).sum().item())

    def check(number):
        first, _, second = decode(encode([np.full(99, number), Slow(), np.full(77, -number)]))
        return (first == number).all() and (second == -number).all()

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(check, range(400)))


def test_a_typed_codec_checks_types_and_carries_arrays():
    codec = Codec(Record)
    got = codec.decode(codec.encode(Record("r", np.arange(100), Boxed((1, {2})))))
    assert (got.name, got.data.tolist(), got.extra.value) == ("r", list(range(100)), (1, {2}))
    with pytest.raises(WireError, match=r"Expected `str`, got `int` - at `\$.name`"):
        codec.decode(codec.encode(Record(1, np.arange(3))))
    with pytest.raises(WireError, match=r"Expected `numpy\.ndarray`"):
        codec.decode(codec.encode(Record("r", [1, 2])))


def test_other_types_need_the_hook():
    class Point:
        def __init__(self, xy):
            self.xy = xy

    with pytest.raises(WireError, match=r"cannot encode a .*Point; see baton.wire.register"):
        encode([Point(0)])
    register(Point, lambda point: point.xy, Point)
    assert_same(carried(Point(np.arange(99))).xy, np.arange(99))


@pytest.mark.parametrize(
    "value", [collections.namedtuple("Pair", "a b")(1, 2), collections.Counter("aa"), np.ma.masked_all(2), "\ud800"]
)
def test_what_would_come_back_changed_is_refused(value):
    with pytest.raises(WireError, match="cannot encode"):
        encode(value)


def test_a_cycle_is_an_error():
    loop = []
    loop.append(loop)
    with pytest.raises(WireError, match="recursion"):
        encode(loop)


def test_pickle_needs_both_ends():
    with pytest.raises(WireError, match="cannot encode a function"):
        encode(lambda: 1)
    frames = encode({"f": lambda x: x + 1}, allow_pickle=True)
    with pytest.raises(WireError, match="pickle, which this end does not allow"):
        decode(frames)
    assert decode(frames, allow_pickle=True)["f"](1) == 2


def test_damage_is_named():
    header, frame = encode(np.arange(100))
    for frames, words in [
        ([], "empty"),
        ([header[:-3], frame], "truncated"),
        ([header], "frame 1 is missing"),
        ([header, frame[:-8]], "has 792 bytes, but the header says 800"),
        ([header, frame, frame], "frames that its header does not mention"),
        ([header.replace(b"numpy.array", b"nompy.array"), frame], "has not registered"),
        ([encode(Colour.RED)[0].replace(b"Colour", b"Colorr")], "has not imported"),
        ([header.replace(b"<i8", b"|O8"), frame], "cannot decode"),
    ]:
        with pytest.raises(WireError, match=words):
            decode(frames)


def test_randomly_damaged_frames_decode_or_raise_wire_error():
    rng = random.Random(0)
    value = [Record("r", np.arange(64.0)), {(1, 2): np.array([None, "x"]), "c": Colour.RED}, np.int8(3), 2**70]
    intact, refused = [bytes(frame) for frame in encode(value)], 0
    for _ in range(3000):
        frames = [bytearray(frame) for frame in intact]
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(frames[0]))
            frames[0][at : at + rng.randint(0, 2)] = rng.randbytes(rng.randint(0, 2))
        try:
            decode(frames)
        except WireError:
            refused += 1
    assert refused > 2000


def test_another_process_decodes_without_hints_and_without_torch():
    frames = [bytes(frame) for frame in encode([Tokens("a", [1]), np.ones(200, ml_dtypes.bfloat16)])]
    program = f"""
import sys, baton.wire
assert "numpy" not in sys.modules
import baton.request.events
tokens, array = baton.wire.decode({frames!r})
baton.wire.encode([tokens, array])
print(tokens.token_ids, array.dtype, "torch" in sys.modules)
"""
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert output == "[1] bfloat16 False\n"


def test_the_manuals_examples():
    names = {}
    for block in re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/transport.md").read_text(), re.S
    ):
        exec(block, names)
    assert_same(names["value"], {"ids": np.arange(1000), "step": (1, 2)})
    assert carried(names["Fraction"](1, 3)) * 3 == 1
