"""Checks the Grafana files against the models that Grafana generates from its own schemas."""

import enum
import itertools
import json
import typing

import pytest
import yaml

from tests.support.programs import ROOT

plugins = pytest.importorskip("grafana_foundation_sdk.cog.plugins", reason="needs Python 3.11")

from grafana_foundation_sdk.cog.encoder import JSONEncoder  # noqa: E402
from grafana_foundation_sdk.models import alerting, dashboard, units  # noqa: E402

plugins.register_default_plugins()
DASHBOARD = json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())
ALERTING = (ROOT / "deploy/grafana/alerting.yml").read_text()
PANELS = DASHBOARD["panels"]


def leaves(value, path=()):
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(child, (*path, key))
    else:
        yield path, value


def wrong_choices(model):
    """The SDK reads any value into a field that has a fixed set of them."""
    if isinstance(model, list):
        yield from itertools.chain.from_iterable(map(wrong_choices, model))
    elif hasattr(model, "to_json"):
        for name, hint in typing.get_type_hints(type(model)).items():
            value = getattr(model, name)
            for kind in (hint, *typing.get_args(hint)) if value is not None else ():
                is_enum = isinstance(kind, enum.EnumMeta)
                if is_enum or typing.get_origin(kind) is typing.Literal:
                    choices = list(kind) if is_enum else typing.get_args(kind)
                    if not isinstance(value, list) and value not in choices:
                        yield name, value
            yield from wrong_choices(value)


def unknown(model_class, document):
    """What Grafana's model drops from the document, or does not allow."""
    model = model_class.from_json(document)
    kept = set(leaves(json.loads(json.dumps(model, cls=JSONEncoder))))
    return [*(set(leaves(document)) - kept), *wrong_choices(model)]


def test_grafana_knows_every_field_of_the_dashboard():
    assert unknown(dashboard.Dashboard, {**DASHBOARD, "panels": []}) == []
    for panel in PANELS:
        assert (
            unknown(dashboard.RowPanel if panel["type"] == "row" else dashboard.Panel, panel) == []
        )


def test_the_check_catches_a_wrong_field_and_a_wrong_choice():
    panel = {"type": "stat", "titel": "MFU", "options": {"graphMode": "bars"}}
    assert unknown(dashboard.Panel, panel) == [(("titel",), "MFU"), ("graph_mode", "bars")]


def test_every_unit_is_one_of_grafanas():
    configs = [panel["fieldConfig"] for panel in PANELS if "fieldConfig" in panel]
    used = {config["defaults"].get("unit", "short") for config in configs}
    properties = [p for c in configs for o in c["overrides"] for p in o["properties"]]
    used |= {p["value"] for p in properties if p["id"] == "unit"}
    assert used <= {value for value in vars(units).values() if isinstance(value, str)}


def test_panels_fill_the_grid_without_overlap_and_follow_the_data_source_variable():
    cells = [
        (grid["x"] + x, grid["y"] + y)
        for grid in (panel["gridPos"] for panel in PANELS)
        for x, y in itertools.product(range(grid["w"]), range(grid["h"]))
    ]
    assert sorted(cells) == list(itertools.product(range(24), range(len(cells) // 24)))
    assert len({panel["id"] for panel in PANELS}) == len(PANELS)
    sources = {value for path, value in leaves(DASHBOARD) if path[-2:] == ("datasource", "uid")}
    assert sources == {"${datasource}"}


def test_the_alerting_file_has_the_drop_and_throttle_rules_in_grafanas_format():
    document = yaml.safe_load(ALERTING)
    (group,) = document["groups"]
    assert document["apiVersion"] == 1
    assert set(group) == {"orgId", "name", "folder", "interval", "rules"}
    titles = [rule["title"] for rule in group["rules"]]
    assert titles == ["MfuGpuThrottled", "MfuDropSudden", "MfuDropSlow"]
    for rule in group["rules"]:
        assert unknown(alerting.Rule, rule) == []
        query, condition = rule["data"]
        assert (rule["condition"], condition["model"]["expression"]) == ("B", query["refId"])
        assert rule["noDataState"] == "OK" and len(rule["uid"]) <= 40
    assert "$" not in ALERTING
