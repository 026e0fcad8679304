"""What a control host sees of its agents, and how a host is retired."""

import json

import pytest

from capacity import errors
from tests.agent.test_outages import shell, wait_until_up
from tests.cli.shell import row
from tests.support.broker import agent, on_bus, states
from tests.support.service import Service
from tests.support.site import eventually, sql

pytestmark = [pytest.mark.servers, pytest.mark.slow, pytest.mark.xdist_group("broker")]


def test_the_agents_are_listed_and_a_host_is_retired(site, broker):
    broken = {"volume_driver": "file", "path": "missing"}
    with agent(site, broker, "h1", a=10) as h1, agent(site, broker, "h2", b=10, c=broken):
        wait_until_up(manager := site.start(on_bus(broker)), 2)
        eventually(lambda: len(states(manager)) == 2 and manager.list_agents()[1].faults)
        volume, run = manager.create_volume(1, pools="a"), shell(site)
        first, second = json.loads(run("agent", "list", "--json").out)
        assert (first["host"], first["backends"], list(second["faults"])) == ("h1", ["h1@a"], ["h2@c"])
        assert row(run("agent", "list").out, "h1")[:5] == [first["id"], "h1", first["machine"], "up", first["version"]]
        assert f"`capacity driver check a` on {first['machine']}" in run("driver", "check", "h1@a").err
        with Service(site.path) as service:
            metrics = service.client(admin=True).get("/metrics").text
        assert f'capacity_agent_up{{agent="{first["id"]}",host="h1"}} 1' in metrics
        assert f'capacity_agent_backend_up{{agent="{second["id"]}",backend="h2@c",host="h2"}} 0' in metrics

        assert run("pool", "drain", "h1@a").status == 0
        assert "stop it first" in run("agent", "forget", "h1").err
        assert h1.stop() == 0
        assert "pool forget" in run("agent", "forget", "h1").err
        assert (run("pool", "forget", "h1@a").status, run("agent", "forget", "h1").status) == (0, 0)
        assert ([each.host for each in manager.list_agents()], states(manager)) == (["h2"], {"h2@b": "up"})
        assert (manager.get_volume(volume).pool, manager.audit()) == ("h2@b", [])
        with pytest.raises(errors.NotFound):
            manager.forget_agent("h1")


def test_data_goes_between_a_processs_own_pool_and_an_agents(site, broker):
    with agent(site, broker, "h1", a=1):
        manager = site.start(on_bus(broker, host="here"), own=site.files("own", total_capacity_gb=1))
        eventually(lambda: states(manager) == {"h1@a": "up", "here@own": "up"})
        (image := site.folder / "image.raw").write_bytes(data := b"boot".ljust(1 << 20, b"\0") + b"x" * 4096)
        volume = manager.create_volume(image=image, pools="a")
        for pool in ("here@own", "h1@a"):
            volume = manager.move_volume(volume, pool)
        assert (site.storage("a").read_data(volume.backend_name, len(data)) == data, manager.audit()) == (True, [])


def test_an_idle_agent_holds_one_connection_to_the_database(site, broker, postgresql):
    site.url = postgresql.new_database()
    manager, own = site.start(on_bus(broker)), site.url
    site.url += "?application_name=agent"
    with agent(site, broker, "h1", **{name: {"report_interval": 1} for name in "abc"}):
        site.url = own
        wait_until_up(manager)
        manager.create_volumes([{"size_gb": 1}] * 9)
        query, beats, counts = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'agent'", set(), []
        while len(beats) < 5 and len(counts) < 2000:
            counts.append(sql(manager, query)[0][0])
            beats.add(manager.list_agents()[0].heartbeat_at)
        assert (min(counts), max(counts) <= 2) == (1, True)


def test_the_dashboard_has_an_agents_pools_with_their_samples_and_says_since_when_it_is_away(site, broker, browser):
    thin = {"size_gb": 100, "thin_provisioning": True, "max_over_subscription_ratio": 10}
    with agent(site, broker, "h1", a=thin) as h1:
        wait_until_up(manager := site.start(on_bus(broker)))
        site.storage("a").write((volume := manager.create_volume(150, "db")).backend_name, 99)
        manager.refresh()
        assert manager.measure_volume(volume).written_gb == 99 and sql(manager, "SELECT * FROM samples")
        with Service(site.path) as service:
            browser.open(admin := service.client(admin=True), "/ui/search?q=h1")
            assert browser.each("#pools th a") == ["h1@a"] and "up warning 99%" in browser.text("#pools")
            browser.follow("#agents td a")
            browser.follow("#pools th a")
            assert "db available 150 GB 99 GB" in browser.text("#volumes")
            h1.process.kill()
            eventually(lambda: "1 of 1 agent away" in (page := admin.get("/ui").text) and "1 down" in page)
            since = f"Down since {manager.list_agents()[0].heartbeat_at:%Y-%m-%d %H:%M:%S} UTC"
            browser.resize(390)
            for path, words in (("/ui", since), ("/ui/pool?name=h1@a", since), ("/ui/agents", "it is silent")):
                browser.open(admin, path)
                assert words in browser.text() and browser.unreadable() == []
