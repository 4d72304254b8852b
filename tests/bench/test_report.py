import csv
import json
import os

import pytest

from specjax.bench.results.report import VERSION, Report
from specjax.bench.results.text import render
from specjax.errors import ConfigError


def test_a_report_survives_saving_and_formulas_stay_text(tmp_path):
    names = ["=1+1", "@x", " -2", "+a", 'naïve, "quoted"']
    rows = [{"name": name, "value": -1.5} for name in names] + [{"error": "none left"}]
    report = Report("rounds", {"model": "m"}, {"device": "d"}, {"rounds": rows}, ["a note"])
    report.save(tmp_path / "new")
    assert Report.load(tmp_path / "new" / "rounds.json") == report
    saved = list(csv.DictReader((tmp_path / "new" / "rounds.csv").read_text("utf-8").splitlines()))
    assert [row["name"] for row in saved] == ["'=1+1", "'@x", "' -2", "'+a", names[-1], ""]
    assert saved[0]["value"] == "-1.5" and saved[-1]["error"] == "none left"
    assert all(text in render(report) for text in ("device d", "| =1+1 ", "none left", "a note"))


def test_a_write_that_is_cut_short_leaves_the_last_result(tmp_path, monkeypatch):
    report = Report("rounds", {})
    report.add("rounds", {"value": 1}, tmp_path)

    def cut_short(descriptor):
        os.ftruncate(descriptor, 9)
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", cut_short)
    with pytest.raises(ConfigError, match="No space"):
        report.add("rounds", {"value": 2}, tmp_path)
    assert Report.load(tmp_path / "rounds.json").tables == {"rounds": [{"value": 1}]}
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [(json.dumps({"version": VERSION + 1}), "upgrade"), *((text, "not a result") for text in ("{", "{}", "[1]", "3"))],
)
def test_other_files_are_refused(tmp_path, text, cause):
    (tmp_path / "x.json").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        Report.load(tmp_path / "x.json")
