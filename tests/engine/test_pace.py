import pytest

from baton.engine.pace import paced


@pytest.mark.parametrize(
    ("tokens", "seconds", "budget"),
    [(32, 0.1, 256), (32, 0.0, 256), (32, 2.5, 25), (256, 20.0, 25), (32, 60.0, 8), (8, 0.25, 64), (1, 5.0, 100)],
)
def test_the_budget_follows_the_measured_speed(tokens, seconds, budget):
    assert paced(100, 256, tokens, seconds) == budget
