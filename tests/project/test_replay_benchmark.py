"""The replay benchmark reads the documented folder, and says so when it has none."""

import json

from benchmarks import replay


def test_it_skips_with_no_folder_and_fails_on_an_empty_one(tmp_path):
    [(what, figure, met)] = replay.run(None)
    assert (what, met) == ("skipped", None)
    assert "--recordings" in figure
    assert [met for _, _, met in replay.run(tmp_path)] == [False]


def test_it_labels_and_finds_a_slowdown_that_begins_with_a_restart(tmp_path):
    values = [10_000] * 150 + [90_000] + [10_700] * 120  # Two hours, and then 7% slower.
    run = {"name": "made up", "log_interval": 1, "stride": 5, "ms": values}
    (tmp_path / "steps").mkdir()
    (tmp_path / "steps/megatron_golden.json").write_text(json.dumps([run]))
    figures = [figure for _, figure, met in replay.run(tmp_path) if met]
    assert figures == ["1 in 1 runs of 4 h", "1 of 1"]
