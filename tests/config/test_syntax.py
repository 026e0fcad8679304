"""Files as deployers write them give the clean file's result, or a message with the place and the cause."""

import traceback

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from capacity.errors import ConfigError
from tests.config.conftest import ARRAY, one_backend

CLEAN = f"""\
[DEFAULT]
enabled_backends = fast, bulk

[fast]
volume_driver = {ARRAY}
path = my pools/café
mode = safe
reserved_percentage = 20
thin_provisioning = true

[bulk]
volume_driver = {ARRAY}
"""

FORMS = {
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "no final newline": CLEAN.rstrip(),
    "no spaces": CLEAN.replace(" = ", "="),
    "colons": CLEAN.replace(" = ", ": "),
    "trailing spaces": CLEAN.replace("\n", " \t\n"),
    "no-break spaces": CLEAN.replace(" = ", "\u00a0=\u00a0"),
    "lower-case default": CLEAN.replace("[DEFAULT]", "[default]"),
    "section in another case": CLEAN.replace("[fast]", "[ Fast ]"),
    "option in another case": CLEAN.replace("reserved_percentage", "Reserved-Percentage"),
    "choice in another case": CLEAN.replace("safe", "Safe"),
    "True": CLEAN.replace("true", "True"),
    "yes": CLEAN.replace("true", "yes"),
    "on": CLEAN.replace("true", "on"),
    "quoted": CLEAN.replace("= 20", '= "20"').replace("my pools/café", "'my pools/café'"),
    "quoted list": CLEAN.replace("fast, bulk", '"fast, bulk"'),
    "quoted items": CLEAN.replace("fast, bulk", '"fast", "bulk"'),
    "untidy list": CLEAN.replace("fast, bulk", "fast,, bulk,fast,"),
    "list on several lines": CLEAN.replace("fast, bulk", "\n  fast,\n  bulk"),
    "empty leftover keys": CLEAN + 'total_capacity_gb =\nthin_provisioning =\nold_option =\npath = ""\n',
    "one line indented": CLEAN.replace("mode", "  mode"),
    "all lines indented": "\t" + CLEAN.replace("\n", "\n\t"),
    "comments": CLEAN.replace("mode", "# a = b\n; c\n  # d\nmode"),
    "old option name": CLEAN.replace("mode", "style"),
}

RULES = [
    "volume.size <= 2000 and capabilities.utilization < 80",
    "(capabilities.total_volumes < 400) ? 90 : 20",
    "(volume.size + stats.allocated_capacity_gb) < (3.0 * stats.total_capacity_gb)",
    'volume.project_id == "proj-blue"',
    'capabilities.rack == "row #1"',
    '"a" == volume.project_id or volume.project_id == "b"',
]


def meaning(config):
    return {name: (dict(backend.conf), backend.settings) for name, backend in config.backends.items()}


@pytest.mark.parametrize("form", FORMS)
def test_form_means_the_same_as_the_clean_file(load, tmp_path, form):
    clean = meaning(load(CLEAN))
    assert clean["fast"][0]["path"] == f"{tmp_path}/my pools/café"
    assert meaning(load(FORMS[form])) == clean


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("reserved_percentage = 20 # spare", "a comment goes on a line of its own"),
        ("path = pools/a ; spare", "a comment goes on a line of its own"),
        ('path = "a" # not "b"', "a comment goes on a line of its own"),
        ("path = # none yet", "a comment goes on a line of its own"),
        ('filter_function = "volume.size < 5" # small', "a comment goes on a line of its own"),
        ("path = pools/a\n  mode: safe", "the indented line below"),
        ('path = "pools/a', "doesn't end with it"),
        ("path = \u201cpools/a\u201d", "curly quotes"),
        ("max_over_subscription_ratio = 1,5", "with a point"),
        ("total_capacity_gb = 1,000", "no other separator"),
        ("reserved_percentage = 20%", "leave out the % sign"),
        ("total_capacity_gb = 10G", "no unit"),
        ("password = pa$word", "write $$"),
        ("password = pa\\$word", "write $$"),
        ("password = $state_path", "write $$"),
        ("path = $HOME/pools", "write $$ for a dollar sign; the only variable is $state_path"),
    ],
)
def test_ambiguous_value_is_refused_with_its_place_and_cause(refusal, line, cause):
    message = refusal(one_backend(line))
    assert message.startswith(f"line 6: [fast] {line.split()[0]}: ")
    assert cause in message


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (one_backend("mode = safe\nMODE = quick"), "line 7: [fast] mode: is given twice, here and on line 6"),
        (one_backend("mode = safe\nstyle = quick"), "line 7: [fast] style: is given twice, here and on line 6"),
        (one_backend("[Fast]"), "line 6: [Fast] is given twice, here and on line 4"),
        (one_backend("[api] # later"), "line 6: a section's line holds only [name]"),
        (one_backend("[api] # see [trace]"), "line 6: a section's line holds only [name]"),
        (one_backend("thin_provisioning"), "line 6: in [fast]: expected `option = value`"),
        (one_backend("\n  stray"), "line 7: is indented"),
        (one_backend("path = a\u200b"), "line 6: holds the invisible character U+200B"),
        ("enabled_backends = a\n", "line 1: an option stands before the first section"),
        (one_backend("path = café").encode("latin-1"), "line 6: is not UTF-8 text"),
        (one_backend().encode("utf-16"), "line 1: is not UTF-8 text"),
        pytest.param("#" * (5 << 20), "is over 4 MB", id="huge file"),
        pytest.param(one_backend("path = " + "a" * 300_000), "line 6: [fast] path: a value can", id="huge value"),
        pytest.param(one_backend("portal = a\n" * 1000), "line 1005: [fast] can have at most", id="huge section"),
    ],
)
def test_bad_syntax_is_refused_with_its_line(refusal, text, message):
    assert refusal(text).startswith(message)


@pytest.mark.parametrize(
    ("typed", "read"),
    [
        ("pa$$word", "pa$word"),
        ("a\\$$b$$$$", "a\\$b$$"),
        ("$$state_path", "$state_path"),
        ("a#b;c=d:e%f", "a#b;c=d:e%f"),
        ('"a # b"', "a # b"),
        ('" a "', " a "),
    ],
)
def test_text_is_read_exactly(load, typed, read):
    inherited = load(one_backend(rest=f"[backend_defaults]\npassword = {typed}"))
    assert inherited.backends["fast"].conf.password == read
    assert load(one_backend(f"password = {typed}")).backends["fast"].conf.password == read


@pytest.mark.parametrize(
    ("typed", "read"),
    [
        *((f'"{rule}"', rule) for rule in RULES[:-1]),
        *((f"'{rule}'", rule) for rule in RULES),
        *((rule, rule) for rule in RULES),
        ('volume.name\u00a0==\u00a0"a\u00a0b"', 'volume.name == "a\u00a0b"'),
        ('"volume.size < 5 and\n  volume.size == 2"', "volume.size < 5 and\nvolume.size == 2"),
    ],
)
def test_site_rule_keeps_its_inner_quotes_and_loses_outer_ones(load, typed, read):
    found = load(one_backend(f"filter_function = {typed}\ngoodness_function = {typed}")).backends["fast"].settings
    assert found.filter_function == found.goodness_function == read


@pytest.mark.parametrize("typed", ['{"tier": "gold"}', '\'{"tier": "gold"}\'', '{\n  "tier": "gold"\n  }'])
def test_extra_capabilities_are_a_json_object(load, typed):
    found = load(one_backend(f"extra_capabilities = {typed}")).backends["fast"].settings
    assert found.extra_capabilities == {"tier": "gold"}


@pytest.mark.parametrize(
    "lines",
    [
        "password hunter2",
        "password hunter2=x",
        "= hunter2",
        "pasword = hunter2",
        "password = a$hunter2",
        "password = hunter2 # old",
        "password = abc\nhunter2==",
        "password = hunter2\npassword = hunter2",
        "path = a\n  password: hunter2",
        "\n  password: hunter2",
        "pin = hunter2",
        "url = ftp://admin:hunter2@array",
        "[database] connection = postgresql://u:hunter2@db/c",
        "[database]\nconnection postgresql://u:hunter2@db/c",
        "[database]\nconnection = u:hunter2@db/c",
        "[database]\nconnection = postgresql://u:a@hunter2@db/c",
        "[oslo_messaging_rabbit]\nssl_key_password = $hunter2",
    ],
)
def test_no_error_shows_a_secret(load, lines):
    with pytest.raises(ConfigError) as caught:
        load(one_backend(lines))
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_no_repr_shows_a_secret(load):
    config = load(
        one_backend(
            "password = hunter2",
            default="transport_url = rabbit://u:hunter2@bus/",
            rest="[database]\nconnection = postgresql://u:hunter2@db/c\n[oslo_messaging_rabbit]\nkey = hunter2",
        )
    )
    (backend,) = config.backends.values()
    assert backend.conf.password == "hunter2"
    assert "hunter2" not in repr([config, config.conf, config.conf.database, config.places, backend.conf])


PIECES = [*"[]=:#;$\"', \t\n\\{}%-.019é\x00", "\n[api]\n", "\n[policy:a]\nweighers=", "\n[rebalance]\nweights=", "nan"]


@settings(derandomize=True, max_examples=150, deadline=None, suppress_health_check=list(HealthCheck), database=None)
@given(st.integers(0, len(CLEAN)), st.lists(st.sampled_from(PIECES), max_size=6))
def test_damaged_file_loads_or_gets_one_line(load, path, at, pieces):
    try:
        load(CLEAN[:at] + "".join(pieces) + CLEAN[at:])
    except ConfigError as error:
        assert str(error).startswith(str(path))
        assert "\n" not in str(error)
