"""The gate on recorded instruction counts. `ci/nox -s bench` applies it to the models."""

from benchmarks import mlperf_tiny, recorded
from benchmarks.cortex_m import CORES

RECORD = {"cortex-m4": {"ds_cnn": 1000}}


def test_two_percent_more_passes_and_beyond_fails():
    assert recorded.regressions({"cortex-m4": {"ds_cnn": 1020}}, RECORD) == []
    (found,) = recorded.regressions({"cortex-m4": {"ds_cnn": 1021}}, RECORD)
    assert "ds_cnn on cortex-m4" in found and "2.1%" in found


def test_a_count_without_a_record_fails():
    assert recorded.regressions({"cortex-m55": {"ds_cnn": 1}}, RECORD)


def test_recording_some_counts_keeps_the_others(tmp_path):
    path = tmp_path / "counts.json"
    recorded.update(RECORD, path)
    recorded.update({"cortex-m4": {"resnet8": 5}}, path)
    assert recorded.read(path) == {"cortex-m4": {"ds_cnn": 1000, "resnet8": 5}}


def test_every_model_has_a_record_on_every_core():
    record = recorded.read()
    assert all(set(record[core]) == set(mlperf_tiny.NAMES) for core in CORES)
