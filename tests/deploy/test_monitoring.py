"""The alerts and the dashboard, against promtool and a real router's metrics."""

import asyncio
import json
import re
from collections import defaultdict

import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.emulated import one_replica
from tests.support.kube import ROOT, run
from tests.support.routers import run_router

pytestmark = pytest.mark.integration

ALERTS = ROOT / "deploy/prometheus/alerts.yaml"
RULES = [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]
PANELS = json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel.get("targets", [])]
FROM_PROMETHEUS = {"namespace", "job", "instance"}

# A minute a sample, for an hour. Each fault replaces the series that match its pattern.
HEALTHY = {
    "up{}": "1x60",
    'kvroute_replica_up{model="m",replica="a"}': "1x60",
    'kvroute_replica_up{model="m",replica="b"}': "1x2 0x3 1x60",
    'kvroute_requests_total{model="m",status="200"}': "0+1000x60",
    'kvroute_requests_total{model="m",status="502"}': "0+5x60",
    'kvroute_requests_total{model="m",status="429"}': "0+10x60",
    'kvroute_cut_replies_total{model="m"}': "0+1x60",
    'kvroute_hold_seconds_bucket{model="m",le="10.0"}': "0+950x60",
    'kvroute_hold_seconds_bucket{model="m",le="45.0"}': "0+1000x60",
    'kvroute_hold_seconds_bucket{model="m",le="+Inf"}': "0+1000x60",
    'kvroute_index_alarms_total{replica="a",cause="c"}': "0x20 1x40",
    'kvroute_index_exact{replica="a"}': "1x60",
    'kvroute_index_exact{replica="without-events"}': "0x60",
    'kvroute_exact_tokens{model="m"}': "0x2 1x60",
    "kvroute_redis_up{}": "1x60",
    'kvroute_discovery_up{source="kubernetes"}': "1x60",
}
FALLS, VANISHES, RISES = "1x9 0x50", "1x9 stale", "0x9 0+200x50"
FAULTS = [
    ({}, []),
    ({"^up": FALLS}, ["NoRouter"]),
    ({'replica_up.*"a"': FALLS}, ["ReplicaDown"]),
    ({"replica_up": VANISHES}, ["NoReplica", "FleetEmpty"]),
    ({"replica_up": FALLS}, ["NoReplica", "FleetEmpty", "ReplicaDown"]),
    ({'"502"': RISES}, ["Errors"]),
    ({'"429"': RISES}, ["Refusing"]),
    ({"cut_replies": RISES}, ["CutReplies"]),
    ({'le="10.0"': "0+500x60"}, ["LongHolds"]),
    ({"index_alarms": RISES}, ["IndexWrong"]),
    ({'index_exact.*"a"': FALLS}, ["EventsLost"]),
    ({"exact_tokens": FALLS}, ["NoTokenizer"]),
    ({"redis_up": FALLS}, ["RedisDown"]),
    ({"discovery_up": FALLS}, ["DiscoveryDown"]),
]


def scenario(changes, alerts):
    def values(name):
        return next((new for pattern, new in changes.items() if re.search(pattern, name)), HEALTHY[name])

    series = [{"series": name.replace("{", '{job="kvroute",'), "values": values(name)} for name in HEALTHY]
    check = {
        "expr": 'group by (alertname) (last_over_time(ALERTS{alertstate="firing"}[1h]))',
        "eval_time": "55m",
        "exp_samples": [{"labels": f'{{alertname="Kvroute{name}"}}', "value": 1} for name in alerts],
    }
    return {"name": str(changes), "interval": "1m", "input_series": series, "promql_expr_test": [check]}


def test_each_fault_fires_its_alerts_and_no_other(tmp_path):
    assert {f"Kvroute{name}" for _, names in FAULTS for name in names} == {rule["alert"] for rule in RULES}
    tests = {"rule_files": [str(ALERTS)], "tests": [scenario(*fault) for fault in FAULTS]}
    (tmp_path / "tests.yaml").write_text(yaml.safe_dump(tests))
    run("promtool", "test", "rules", tmp_path / "tests.yaml")


def test_prometheus_takes_its_configuration_and_the_dashboards_queries(tmp_path):
    assert f"{len(RULES)} rules found" in run(
        "promtool", "check", "config", ALERTS.with_name("prometheus.yaml")
    )
    rules = [{"record": f"q{n}", "expr": q.replace("$__rate_interval", "1m")} for n, q in enumerate(QUERIES)]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": [{"name": "dashboard", "rules": rules}]}))
    run("promtool", "check", "rules", tmp_path / "rules.yaml")


async def test_a_real_router_has_each_metric_and_label_that_they_name(redis_url):
    def scrape(replica):
        with run_router(
            "--service-discovery-dns", replica.url, "--redis-url", redis_url, "--tokenizer", "none"
        ) as router:
            body = {"model": replica.model, "prompt": "Hello", "max_tokens": 2, "stream": True}
            with httpx.Client(trust_env=False, timeout=60) as client:
                client.post(f"{router.url}/v1/completions", json=body).raise_for_status()
                return client.get(f"{router.admin_url}/metrics").text

    async with one_replica() as (replica, _):
        text = await asyncio.to_thread(scrape, replica)
    declared, labels = set(re.findall(r"^# TYPE (\w+)", text, re.MULTILINE)), defaultdict(set)
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            labels[sample.name] |= sample.labels.keys() | FROM_PROMETHEUS
    labels["up"] = FROM_PROMETHEUS

    for query in (*QUERIES, *(rule["expr"] for rule in RULES)):
        selectors = re.findall(r"(\w+)\{([^}]*)\}", query)
        assert len(selectors) >= max(1, query.count("kvroute_")), query
        grouped = set(re.findall(r"\w+", " ".join(re.findall(r"by \(([^)]*)\)", query))))
        for name, matchers in selectors:
            assert name in declared | labels.keys(), query
            if name in labels:  # counters of faults have no series until one happens
                assert set(re.findall(r"(\w+)[=!]", matchers)) <= labels[name], query
        if all(name in labels for name, _ in selectors):
            assert grouped <= set().union(*(labels[name] for name, _ in selectors)), query
    run("promtool", "check", "metrics", stdin=text)
