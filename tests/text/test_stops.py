import random

from baton.text.stops import StopStrings


def cut(text, stops, keep_match):
    for end in range(len(text) + 1):
        if matches := [stop for stop in stops if text[:end].endswith(stop)]:
            return text[: end if keep_match else end - max(map(len, matches))]
    return text


def test_any_pieces_give_the_text_before_the_first_stop():
    draw = random.Random(0)

    def word(low, high):
        return "".join(draw.choices("ab\n", k=draw.randint(low, high)))

    for _ in range(3000):
        strings, keep_match = [word(1, 6) for _ in range(draw.randint(0, 3))], draw.random() < 0.3
        pieces = [word(0, 4) for _ in range(8)]
        stops, text = StopStrings(strings, keep_match), ""
        for piece in pieces:
            if stops.match is None:
                text += stops.feed(piece)
        assert text + stops.finish() == cut("".join(pieces), strings, keep_match), (pieces, strings)


def test_only_a_possible_beginning_is_held_back():
    stops = StopStrings(["\nUser:"])
    assert [stops.feed(piece) for piece in ("Hi", "!\n", "Us", "ed", "\n")] == ["Hi", "!", "", "\nUsed", ""]
    assert stops.finish() == "\n"
