from pathlib import Path

import pytest
from oslo_config import cfg

from capacity import config
from capacity.auth import rules as policy
from capacity.auth.principal import Principal
from capacity.auth.rules import Rule, Rules
from capacity.errors import ConfigError
from tests.api.conftest import made

ROOT = Path(__file__).parents[2]
NAMED = "[api]\npolicy_file = policy.yaml"

MEMBER = Principal("u", "a", frozenset({"member"}))
ADMIN = Principal("u", "a", frozenset({"member", "admin"}))


def rules(site, text, section=NAMED):
    (site.folder / "policy.yaml").write_text(text)
    return Rules(config.load(site.write(None, section, fast=1)))


def test_sample_is_what_the_module_prints():
    written = (ROOT / "etc/policy.yaml.sample").read_text()
    assert written == policy.sample(), "run python -m capacity.auth.rules > etc/policy.yaml.sample"
    assert set(policy.DEFAULTS) == set(Rule)


def test_sample_changes_nothing_as_it_is_or_uncommented(site):
    def answers(found):
        return [found.allow(rule, who, owner) for rule in Rule for who in (MEMBER, ADMIN) for owner in "ab"]

    built_in = answers(rules(site, "", ""))
    assert answers(rules(site, policy.sample())) == built_in
    assert answers(rules(site, "\ufeff" + policy.sample().replace('#"', '"').replace("\n", "\r\n"))) == built_in
    assert "oslo_policy" not in cfg.CONF


def test_a_rule_can_name_one_user(site):
    found = rules(site, '"metrics": "user_id:u"')
    assert [found.allow(Rule.METRICS, MEMBER._replace(user=user), "a") for user in "uv"] == [True, False]


def test_oslo_policys_own_section_names_a_file_and_a_folder(site):
    (site.folder / "policy.d").mkdir()
    (site.folder / "policy.d/10.yaml").write_text('"metrics": "@"')
    section = "[oslo_policy]\npolicy_file = policy.yaml\npolicy_dirs = policy.d"
    found = rules(site, '"metrics": "!"\n"dashboard": "@"', section)
    assert [found.allow(rule, MEMBER, "a") for rule in (Rule.METRICS, Rule.DASHBOARD, Rule.POOLS)] == [1, 1, 0]


@pytest.mark.parametrize(
    ("text", "section", "words"),
    [
        ('"volume:delte": "!"', NAMED, "volume:delete"),
        ('"metrics":', NAMED, "needs a text in quotes"),
        ('"metrics": !', NAMED, "needs a text in quotes"),
        ('"metrics": "rule:admn"', NAMED, "rule:admn is not defined"),
        ('"metrics": "role:admin or"', NAMED, "can't be read"),
        ('"metrics": "project_id:%(project_id"', NAMED, "can't be read"),
        ('"admin": "rule:admin_or_owner"', NAMED, "refers to itself"),
        ('"metrics": "https://127.0.0.1:1/ask"', NAMED, "another server"),
        ("- metrics", NAMED, "must hold lines like"),
        ("{", NAMED, "not YAML"),
        ("", "[api]\npolicy_file = missing.yaml", "missing.yaml can't be read"),
        ("", "[oslo_policy]\npolicy_dirs = missing", "No such file"),
        ("", "[oslo_policy]\npolicy_fiel = policy.yaml", "policy_fiel: only"),
        ("", f"{NAMED}\n[oslo_policy]\npolicy_file = policy.yaml", "keep one"),
    ],
)
def test_policy_that_would_not_do_what_it_says_is_refused(site, text, section, words):
    with pytest.raises(ConfigError, match=words):
        rules(site, text, section)


@pytest.mark.servers
def test_file_can_widen_and_narrow_what_a_token_may_do(site, serve):
    (site.folder / "policy.yaml").write_text(
        '"watcher": "project_id:bob"\n"metrics": "rule:watcher"\n"all_tenants": "rule:watcher"\n'
        '"volume:delete": "rule:admin"'
    )
    api = serve(None, NAMED)
    path = f"/v3/volumes/{made(api.alice.create(1))['id']}"
    assert [client.get("/metrics").status for client in (api.bob, api.admin)] == [200, 403]
    assert api.alice.delete(path).status == 403
    # Finding another's volume is not yet reading it.
    assert [api.bob.get(each).status for each in (path, "/v3/volumes?all_tenants=1")] == [403, 403]
