import json
import re
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest
from report.results import HOSTILE, crowded, plan, result, variant

from onnxhone.report.as_json import build_json
from onnxhone.report.figures import percent, printable
from onnxhone.report.files import write_reports
from onnxhone.report.html import build_html


class Page(HTMLParser):
    def __init__(self, built):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(build_html(built))
        self.text = " ".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if self.lasttag != "style":
            self.texts.append(data.strip())

    def count(self, name):
        return sum(tag == name for tag, _ in self.tags)


def test_the_recommendation_comes_first():
    page = Page(crowded())
    sections = [attributes.get("id") for tag, attributes in page.tags if tag == "section"]
    assert sections[0] == "recommendation"
    assert [name for name in sections[1:] if name][:2] == ["int8", "slim"]
    assert re.search(r"Use int8 pass .*2\.5 MB .*2\.00x .*99\.50%", page.text[: page.text.index("Variants")])


def test_nothing_is_recommended_or_charted_without_proof():
    page = Page(replace(result(variant("int8", "unverified", agreement=None)), data="", previews=()))
    assert "Nothing to recommend" in page.text
    assert "--data" in page.text
    assert page.count("svg") == page.count("img") == 0


def test_a_variant_that_was_never_run_has_its_reason():
    broken = replace(variant("int8", "fail"), reason="the outputs are renamed", measurements=())
    assert "The outputs are renamed." in Page(result(broken)).text


def test_names_stay_text():
    def structure(page):
        return [(tag, sorted(attributes)) for tag, attributes in page.tags]

    page = Page(crowded(20, HOSTILE))
    assert structure(page) == structure(Page(crowded(20, "plain")))
    assert f"{printable(HOSTILE)}.14" in page.texts
    assert "\x1b" not in page.text


def test_nothing_is_fetched():
    built = crowded(20)
    links = [value for _, found in Page(built).tags for key, value in found.items() if key in ("src", "href")]
    assert {link[:1] if link.startswith("#") else link[:16] for link in links} == {"#", "data:image/jpeg;"}
    assert not re.search(r"<script|url\(|@import", build_html(built))


def test_the_most_sensitive_layers_lead_and_the_rest_are_folded_away():
    html = build_html(result(variant("int8", plan=plan(2000, "n"))))
    shown, folded = (re.findall(r"<code>n\.(\d+)</code>", part) for part in html.split("<details>"))
    assert list(map(int, shown)) == list(range(1995, 1925, -7))
    assert list(map(int, folded)) == list(range(2000))
    assert html.count("<rect") == 2000
    assert len(html) < 1e6


@pytest.mark.parametrize("sensitivity", [None, 0, float("nan")])
def test_layers_without_a_sensitivity_have_a_table_but_no_chart(sensitivity):
    layers = {key: replace(layer, sensitivity=sensitivity) for key, layer in plan(3).layers.items()}
    page = Page(result(variant("int8", plan=replace(plan(0), layers=layers))))
    assert "/net/block.2" in page.texts
    assert page.count("rect") == 0
    assert "nan" not in page.text


def test_samples_are_pictures_where_they_can_be():
    page = Page(result(variant("int8", plan=plan(1), text="cat")))
    assert [found["alt"] for tag, found in page.tags if tag == "img"] == ["photos.jpg", "cat.jpg"]
    assert {"class 3 at 91%", "50% kept", "cat:7"} <= set(page.texts)


def test_a_share_short_of_the_limit_is_not_rounded_up_to_it():
    assert [percent(share) for share in (0.98999, 0.99, 0.9957, 1)] == ["98.99%", "99%", "99.57%", "100%"]


def test_both_reports_are_written(tmp_path):
    write_reports(crowded(3, HOSTILE), tmp_path / "net.v2")
    assert json.loads((tmp_path / "net.v2.report.json").read_bytes())["format_version"] == 2
    assert (tmp_path / "net.v2.report.html").read_text("utf-8").startswith("<!DOCTYPE html>")


def test_every_json_field_is_documented():
    def keys(value):
        if isinstance(value, dict):
            return {*value, *keys([item for key, item in value.items() if key != "layers"])}
        return {key for item in value for key in keys(item)} if isinstance(value, list) else set()

    manual = (Path(__file__).parents[2] / "docs" / "report.md").read_text("utf-8")
    assert keys(json.loads(build_json(crowded(3)))) <= set(re.findall(r"`(\w+)`", manual))
