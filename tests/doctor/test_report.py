"""The stored report and its page."""

import dataclasses
import json
from html.parser import HTMLParser
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from safetrain.doctor.diagnosis import Diagnosis, Finding
from safetrain.doctor.page import render
from safetrain.doctor.report import DoctorReport

STORED = Path(__file__).with_name("report-v1.json").read_text()
REPORT = DoctorReport.from_json(STORED)


def markup(page):
    """Return the tags of a page with their attributes, and its text."""
    parser, tags, text = HTMLParser(), [], []
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, attributes))
    parser.handle_data = text.append
    parser.feed(page)
    return tags, "".join(text)


def test_a_version_1_report_is_read_and_written_unchanged():
    assert REPORT.diagnosis.cause == "retracing"
    assert json.loads(REPORT.to_json()) == json.loads(STORED)


def test_a_report_of_another_version_is_refused():
    with pytest.raises(ValueError, match="version 2"):
        DoctorReport.from_json(json.dumps(json.loads(STORED) | {"version": 2}))


def test_the_page_has_the_verdict_the_time_left_and_the_charts_and_fetches_nothing():
    tags, text = markup(render(REPORT))
    for part in (REPORT.diagnosis.headline, REPORT.diagnosis.where, "Time left until the limit", "traces"):
        assert part in text
    assert sum(tag == "polyline" for tag, _ in tags) > 2
    assert not [tag for tag, attributes in tags if tag == "script" or {"src", "href"} & dict(attributes).keys()]


@given(st.text("<>&\"'/= abpcript", min_size=1))
@example("</title><script>alert(1)</script>")
def test_names_from_the_program_stay_text(name):
    def page(name):
        finding = Finding("retained-objects", 1.0, name, name, name, f"`{name}`", name)
        diagnosis = Diagnosis(True, 1.0, (finding,), name)
        return render(dataclasses.replace(REPORT, script=name, error=name, tensorflow=name, diagnosis=diagnosis))

    tags, text = markup(page(name))
    assert tags == markup(page("plain"))[0]
    assert name in text


@pytest.mark.parametrize("seconds", [[], [0.0], [0.0, 0.0], [0.0, 0.01]])
def test_a_script_that_ended_at_once_still_gets_a_page(seconds):
    level = [20.0] * len(seconds)
    report = DoctorReport("a.py", Diagnosis(None), "finished", seconds=seconds, memory_mib=level, heap_mib=level)
    assert "Can't tell." in markup(render(report))[1]
    assert "Can't tell." in report.to_text()
