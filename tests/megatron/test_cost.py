"""What watching a large model costs. A benchmark: `-s` shows its figures."""

import pytest


@pytest.mark.slow
def test_surveys_take_under_a_ten_thousandth_of_the_time(cluster):
    outcome = cluster.start("cost", ["-m", "tests.megatron.inspection_cost"], reports=False)
    result = outcome.job.result()
    print(result)
    assert result["recipe"] == "current"
    assert result["share"] < 1e-4
