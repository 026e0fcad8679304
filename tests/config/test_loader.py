import socket
import subprocess
import sys

import pytest
from oslo_config import cfg

from capacity import config
from capacity.errors import ConfigError
from capacity.ledger.engines import parse_url
from tests.config.conftest import ARRAY, one_backend
from tests.config.plugins import Collector


def test_defaults(load, tmp_path):
    found = load(one_backend())
    conf = found.conf
    assert (found.state_path, found.shard) == (tmp_path / "state", None)
    assert found.database_url == f"sqlite:///{tmp_path}/state/ledger.db"
    assert (conf.claim_lease, conf.scheduler_max_attempts, conf.host) == (60, 3, socket.gethostname())
    assert (conf.transport_url, conf.database.timeout, conf.api.host, conf.api.port) == (None, 5, "127.0.0.1", 8776)
    assert dict(conf.trace) == {"enabled": True, "path": f"{tmp_path}/state/trace", "max_file_mb": 16, "max_files": 8}
    assert conf.rebalance.thresholds == {"provisioned": 0.1, "allocated": 0.1}
    assert conf.rebalance.weights == {"provisioned": 1, "allocated": 1}
    assert {name: section.interval for name, (_, section) in found.collectors.items()} == {"capacity": 60}


def test_loading_writes_nothing(load, path):
    load(one_backend("path = pools/fast"))
    assert list(path.parent.iterdir()) == [path]


def test_loading_imports_no_heavy_library(path):
    path.write_text(one_backend("path = .", driver="file"))
    script = "import sys, capacity.config; capacity.config.load(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True, check=True).stdout
    assert "capacity.drivers.file" in modules.split()
    assert not {"sqlalchemy", "numpy", "oslo_log.log", "oslo_messaging", "taskflow"} & set(modules.split())


def test_configurations_share_nothing_and_ignore_the_environment(load, monkeypatch):
    monkeypatch.setenv("OS_DEFAULT__CLAIM_LEASE", "7")
    first, second = load(one_backend(default="claim_lease = 0.05")), load(one_backend())
    assert (first.conf.claim_lease, second.conf.claim_lease) == (0.05, 60)
    assert "claim_lease" not in cfg.CONF


def test_file_is_found_in_the_home_folder_and_never_in_the_current_one(path, monkeypatch):
    path.write_text(one_backend())
    home = path.parent / "home"
    monkeypatch.chdir(path.parent)
    monkeypatch.setenv("HOME", str(home))
    with pytest.raises(ConfigError, match="run `capacity init`"):
        config.load()
    (home / ".capacity").mkdir(parents=True)
    (home / ".capacity/capacity.conf").write_text(one_backend())
    assert config.load().path == home / ".capacity/capacity.conf"


@pytest.mark.parametrize(("name", "cause"), [("absent.conf", "No such file"), ("", "Is a directory")])
def test_unreadable_file_is_named(tmp_path, name, cause):
    with pytest.raises(ConfigError, match=f"^{tmp_path / name}: can't be read: {cause}"):
        config.load(tmp_path / name)


def test_paths_start_at_the_files_folder_whatever_it_is_called(tmp_path, monkeypatch):
    folder = tmp_path / "a $b 100%41? é"
    folder.mkdir()
    (folder / "c.conf").write_text(
        one_backend("path = ${state_path}/../p", default="state_path = var", rest="[api]\npolicy_file = ~/p.yaml")
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/op")
    found = config.load(f"{folder.name}/c.conf")
    backend = found.backends["fast"].conf
    assert (found.state_path, backend.path, backend.cache) == (folder / "var", f"{folder}/p", f"{folder}/var/cache")
    assert parse_url(found.database_url, "").database == f"{folder}/var/ledger.db"
    assert found.conf.api.policy_file == "/home/op/p.yaml"


def test_link_to_the_file_leads_to_the_same_ledger(load, path):
    direct = load(one_backend())
    link = path.parent / "elsewhere/capacity.conf"
    link.parent.mkdir()
    link.symlink_to(path)
    assert config.load(link).database_url == direct.database_url


@pytest.mark.parametrize(
    ("typed", "read"),
    [
        ("sqlite:///books.db", "sqlite:///{}/books.db"),
        ("sqlite+pysqlite:///a/books.db?timeout=1", "sqlite+pysqlite:///{}/a/books.db?timeout=1"),
        ("sqlite:///$state_path/books.db", "sqlite:///{}/state/books.db"),
        ("sqlite:////srv/books.db", "sqlite:////srv/books.db"),
        ("postgresql+psycopg://u:a$$b%40@db/c", "postgresql+psycopg://u:a$b%40@db/c"),
        ("postgresql+psycopg://u@/c?host=/run/pg", "postgresql+psycopg://u@/c?host=/run/pg"),
    ],
)
def test_database_url(load, tmp_path, typed, read):
    assert load(one_backend(rest=f"[database]\nconnection = {typed}")).database_url == read.format(tmp_path)


def test_shard_counts_from_one_in_the_file(load):
    assert load(one_backend(default="shard = 2/4")).shard == (1, 4)


def test_each_metric_gets_a_threshold_and_a_weight(load):
    rest = "[rebalance]\nmetrics = provisioned, iops\nthresholds = iops: 0.2\nweights = provisioned:3"
    conf = load(one_backend(rest=rest)).conf.rebalance
    assert (conf.thresholds, conf.weights) == ({"provisioned": 0.1, "iops": 0.2}, {"provisioned": 3, "iops": 1})


def test_collector_gets_its_own_options_and_an_interval(load):
    name = "tests.config.plugins.Collector"
    rest = f"[collector:{name}]\ninterval = 0.5\n[collector:prometheus]\nanything = 1"
    ((cls, section),) = load(one_backend(default=f"enabled_collectors = {name}", rest=rest)).collectors.values()
    assert (cls, dict(section)) == (Collector, {"interval": 0.5, "query": "up"})


def test_libraries_sections_are_kept_as_text(load):
    found = load(one_backend(rest="[oslo_messaging_rabbit]\nSSL = true\nssl_ca_file = /a$$b"))
    rabbit = {"ssl": "true", "ssl_ca_file": "/a$$b"}
    assert found.foreign == {"oslo_messaging_rabbit": rabbit, "oslo_policy": {}, "keystone_authtoken": {}}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("claim_lease = 0", "greater than"),
        ("scheduler_max_attempts = 0", "greater than"),
        ("capacity_weight_multiplier = -inf", "not a number"),
        ("shard = 0/4", "like 2/4"),
        ("shard = 5/4", "like 2/4"),
        ("host = a#b", "can't hold '#'"),
        ("transport_url = bus.example", "is not a URL"),
        ("state_pth = x", "did you mean state_path?"),
        ("reserved_percentage = 5", "it belongs in a backend's section or [backend_defaults]"),
        ("enabled_collectors = promethus", "did you mean prometheus?"),
        ("enabled_collectors = no.such.Collector", "can't be imported"),
    ],
)
def test_bad_default_option_is_refused(refusal, line, cause):
    message = refusal(one_backend(default=line))
    assert message.startswith(f"line 3: [DEFAULT] {line.split()[0]}: ")
    assert cause in message


@pytest.mark.parametrize(
    ("section", "line", "cause"),
    [
        ("database", "connection = sqlite://", "must be a file"),
        ("database", "connection = sqlite:///:memory:", "must be a file"),
        ("rebalance", "thresholds = iops:0.2", "'iops' is not listed in metrics"),
        ("rebalance", "thresholds = provisioned:10", "less than or equal to 1"),
        ("rebalance", "thresholds = provisioned:nan", "not a number"),
        ("rebalance", "thresholds = 0.1", "NAME:VALUE"),
        ("rebalance", "weights = provisioned:0,allocated:0", "above 0"),
        ("api", "tls_cert_file = a.pem", "needs tls_key_file too"),
        ("api", "tls_key_file = a.pem", "needs tls_cert_file too"),
        ("api", "port = 70000", "65535"),
        ("trace", "enable = false", "did you mean enabled?"),
        ("collector:capacity", "intervall = 5", "did you mean interval?"),
    ],
)
def test_bad_option_of_another_section_is_refused(refusal, section, line, cause):
    message = refusal(one_backend(rest=f"[{section}]\n{line}"))
    assert message.startswith(f"line 8: [{section}] {line.split()[0]}: ")
    assert cause in message


@pytest.mark.parametrize("defaults", ["", f"[backend_defaults]\nvolume_driver = {ARRAY}"])
@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("databse", "database"),
        ("DEFAULTS", "DEFAULT"),
        ("backend_default", "backend_defaults"),
        ("policy gold", "policy:gold"),
        ("polcy:gold", "policy:gold"),
        ("collector:promethus", "prometheus"),
    ],
)
def test_misspelt_section_is_not_taken_for_a_spare_backend(refusal, typed, meant, defaults):
    message = refusal(one_backend(rest=f"[{typed}]\nsome_option = 1\n{defaults}"))
    assert message.startswith(f"line 7: [{typed}]: unknown ")
    assert message.endswith(f"did you mean {meant}?")


def test_spare_backend_may_inherit_its_driver(load):
    rest = f"[data]\npath = x\n[backend_defaults]\nvolume_driver = {ARRAY}"
    assert list(load(one_backend(rest=rest)).backends) == ["fast"]
