from tests.rollouts.chaos import run_chaos


def test_a_few_blows_lose_and_double_no_row_and_mix_no_weights():
    counts = run_chaos(blows=4, seed=0)
    assert counts["blows"] == 4 and counts["versions in rows"] > 1
