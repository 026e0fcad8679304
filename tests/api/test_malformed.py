"""Whatever arrives, the answer is never a 5xx, and the books stay right."""

import json
import logging
import re
import socket
from urllib.parse import quote

import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from tests.api.conftest import connect, made, served
from tests.api.test_access import operations
from tests.support.site import Site

pytestmark = [pytest.mark.servers, pytest.mark.xdist_group("malformed")]

ODD = [
    *(None, True, False, 0, -1, 1, 1.5, 2**31, 2**63, 10**400, 1e308, float("nan"), float("inf")),
    *("", " ", "1", "-1", "\u0661", "9" * 5000, "\0", "\ud800", "a\r\nb", "%", "%(x)s", "../..", "x" * 300, "🙂" * 255),
    *([], [[]], [None], [1], ["\0"], {}, {"": ""}, {"a": None}, {"a": {}}, {"\0": "x"}, {"resources:iops": "1e999"}),
]
VALUES = st.sampled_from(ODD) | st.recursive(
    st.sampled_from(ODD) | st.text(max_size=8) | st.integers(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)
VOLUME = {"size": 1, "name": "n", "description": "d", "metadata": {"k": "v"}, "volume_type": "t"}
CREATE = {
    "volume": VOLUME | {"availability_zone": None, "imageRef": None},
    "OS-SCH-HNT:scheduler_hints": {"same_host": ["n"], "different_host": None},
}
#: A good body for each route that takes one.
BODIES = [
    ("POST", "/v3/volumes", CREATE),
    ("POST", "/v3/scheduler-actions/dry-run", CREATE),
    ("PUT", "/v3/volumes/ID", {"volume": {"name": "n", "description": "d", "metadata": {"k": "v"}}}),
    ("POST", "/v3/volumes/ID/action", {"os-extend": {"new_size": 1}}),
    ("POST", "/v3/volumes/ID/action", {"os-migrate_volume": {"host": "only", "assume_idle": False}}),
    *(
        ("POST", "/v3/volumes/OTHER/action", {f"os-{name}": arguments})
        for name, arguments in {
            "retype": {"new_type": "t", "migration_policy": "never"},
            "set_bootable": {"bootable": True},
            "update_readonly_flag": {"readonly": False},
            "reset_status": {"status": "available"},
            "initialize_connection": {"connector": {"host": "h"}},
            "terminate_connection": {"connector": {"host": "h"}},
            "attach": {"instance_uuid": "vm", "host_name": "h", "mountpoint": "/dev/vdb", "mode": "rw"},
            "detach": {"attachment_id": None, "connector": None},
        }.items()
    ),
    ("POST", "/v3/volumes", {"volume": {"size": 1, "snapshot_id": None, "source_volid": "ID", "display_name": "n"}}),
    ("POST", "/v3/snapshots", {"snapshot": {"volume_id": "ID", "name": "s", "force": True, "metadata": {"k": "v"}}}),
    ("POST", "/v3/os-volume-transfer", {"transfer": {"volume_id": "OTHER", "name": "t"}}),
    ("POST", "/v3/os-volume-manage", {"volume": {"host": "only", "ref": {"source-name": "x"}, "bootable": True}}),
    ("POST", "/v3/os-snapshot-manage", {"snapshot": {"volume_id": "ID", "ref": {"source-id": "x"}}}),
    ("POST", "/v3/types/spare/action", {"addProjectAccess": {"project": "eve"}}),
    ("PUT", "/v3/os-services/enable", {"host": "capacity@only", "binary": "cinder-volume"}),
    ("POST", "/v3/volumes/ID/metadata", {"metadata": {"k": "v"}}),
    ("PUT", "/v3/volumes/ID/metadata", {"metadata": {"k": "v"}}),
    ("PUT", "/v3/volumes/ID/metadata/k", {"meta": {"k": "v"}}),
    ("POST", "/v3/types", {"volume_type": {"name": "u", "description": "d", "is_public": True, "extra_specs": {}}}),
    ("PUT", "/v3/types/spare", {"volume_type": {"name": None, "description": "d"}}),
    ("POST", "/v3/types/spare/extra_specs", {"extra_specs": {"k": "v", "resources:iops": "1"}}),
    ("PUT", "/v3/types/spare/extra_specs/k", {"k": "v"}),
    ("PUT", "/v3/os-quota-sets/eve", {"quota_set": {"gigabytes": 1, "volumes": 1}}),
]
PARAMETERS = {
    "/v3/volumes/detail": "limit marker name status metadata all_tenants project_id host",
    "/v3/volumes": "offset sort sort_key sort_dir bootable availability_zone",
    "/v3/snapshots": "marker name status volume_id sort",
    "/v3/os-volume-transfer": "marker name sort project_id",
    "/v3/os-services": "host binary",
    "/v3/limits": "project_id",
    "/v3/types": "limit marker is_public name sort",
    "/v3/projects": "limit marker name",
    "/v3/os-quota-sets/eve": "usage",
    "/v3/scheduler-stats/get_pools": "limit marker detail",
    "/v3/scheduler-actions": "limit marker since until volume_id project_id outcome",
    "/ui": "pool",
}
ODD_TEXT = [*map(str, ODD), "(" * 3000, "[" * 3000, "-" * 3000 + "1", "{[]: 1}", "{1: 'a'}", '{"a": "\\ud800"}']
ODD_TEXT += ["0001-01-01", "9999-12-31T23:59:59-23:00"]
TEXTS = (st.sampled_from(ODD_TEXT) | st.text(max_size=8)).map(lambda text: text.encode(errors="surrogatepass"))
IN_URL = (TEXTS | st.binary(max_size=8)).map(lambda data: quote(data, safe=""))

quick = settings(max_examples=250, deadline=None, database=None, suppress_health_check=list(HealthCheck))


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("malformed"))
    with served(site, only=10_000) as api:
        for name in ("t", "spare"):
            api.manager.create_type(name)
        api.volume_id, api.other_id = (made(api.admin.create(**VOLUME | {"name": name}))["id"] for name in "no")
        yield api
        assert api.manager.audit() == []
    site.close()


def spoilt(good, value):
    """`good` with each of its parts in turn replaced by `value`."""
    yield value
    if isinstance(good, dict):
        yield from (good | {key: each} for key, part in good.items() for each in spoilt(part, value))
    elif isinstance(good, list):
        yield [value]


def exchange(api, data):
    """All that is answered to these bytes."""
    with connect(api) as connection, connection.makefile("rb") as answers:
        connection.sendall(data)
        return answers.read()


def statuses_in(answers):
    return [int(status) for status in re.findall(rb"HTTP/\d.\d (\d{3}) [A-Z]", answers)]


def raw(api, data):
    return statuses_in(exchange(api, data))


def get(target, version=b"HTTP/1.1"):
    return b"GET %s %s\r\nHost: x\r\nConnection: close\r\n\r\n" % (target, version)


def post(api, headers, body=b""):
    """The connection is one to keep, so a body that was taken for another request would get its answer."""
    head = f"POST /v3/volumes HTTP/1.1\r\nHost: x\r\nX-Auth-Token: {api.alice.token}\r\n{headers}\r\n\r\n"
    return head.encode() + body


@seed(1)
@settings(quick, max_examples=900)
@given(st.sampled_from(BODIES), VALUES, st.integers(0, 100))
def test_any_value_anywhere_in_a_body(api, route, value, place):
    method, path, good = route
    bodies = list(spoilt(good, value))
    path, body = (
        text.replace("ID", api.volume_id).replace("OTHER", api.other_id)
        for text in (path, json.dumps(bodies[place % len(bodies)]))
    )
    assert api.admin.request(method, path, body.encode()).status < 500


@seed(2)
@quick
@given(st.sampled_from([(path, name) for path, names in PARAMETERS.items() for name in names.split()]), IN_URL)
def test_any_parameter(api, where, value):
    assert api.admin.get(f"{where[0]}?{where[1]}={value}").status < 500


@seed(3)
@quick
@given(st.sampled_from(list(operations())), IN_URL, st.sampled_from([None, b"{}", b"\xff"]))
def test_any_name_in_a_path(api, operation, name, body):
    method, path = operation
    if "{key" in path:
        path = path.replace("{volume_id}", api.volume_id).replace("{type_id}", "spare")
    assert api.admin.request(method, re.sub(r"\{.*?\}", lambda _: name, path), body).status < 500


HEADERS = "X-Auth-Token Authorization Content-Length Content-Type Host Accept Idempotency-Key Transfer-Encoding Expect"


@seed(4)
@quick
@given(
    st.sampled_from([b"GET /v3/volumes", b"POST /v3/volumes", b"GET /", b"GET /ui", b"TRACE /v3/types"]),
    st.sampled_from(HEADERS.encode().split()) | st.binary(max_size=4),
    st.sampled_from([b"", b"Basic ", b"Bearer "]),
    TEXTS | st.binary(max_size=12),
)
def test_any_header(api, line, name, start, value):
    token = b"" if name == b"Authorization" else f"X-Auth-Token: {api.admin.token}\r\n".encode()
    usual = {b"Host": b"x", b"Connection": b"close", b"Content-Length": b"22"}
    # A second Host would be refused before the application saw it.
    pairs = (usual | {name: start + value}).items() if name == b"Host" else [*usual.items(), (name, start + value)]
    head = b"%s HTTP/1.1\r\n%s%s\r\n" % (line, token, b"".join(b"%s: %s\r\n" % pair for pair in pairs))
    assert max(raw(api, head + b'{"volume":{"size":1} }')) < 500


def test_bad_sizes_and_texts_are_400s_that_make_nothing(api):
    sizes = [None, True, 0, -1, 1.5, "ten", "1e3", "", [1], 2**63, 10**400, float("nan")]
    bodies = [json.dumps({"volume": {"size": size}}).encode() for size in sizes]
    bodies += [b'{"volume": {"size": 1, "name": %s}}' % name for name in (b'"\\u0000"', b'"\\ud800"', b'"\xff"', b"1")]
    bodies += [b'{"volume": {"size": 1, "name": %s}}' % (b"[" * depth + b"]" * depth) for depth in (9, 1000, 30_000)]
    bodies += [b"", b"[]", b"null", b"{}", b'{"volume": {"size": 1}', '{"volume": {"size": 1}}'.encode("utf-16")]
    assert {api.bob.post("/v3/volumes", body).status for body in bodies} == {400}
    assert api.manager.list_volumes(tenant="bob") == []


def test_body_can_have_64_kb_and_no_more(api):
    body = b'{"volume": {"size": 1}}'
    statuses = [api.alice.post("/v3/volumes", body.ljust(size)).status for size in (65536, 65537, 5_000_000)]
    assert statuses == [202, 413, 413]
    assert raw(api, post(api, f"Content-Length: {10**15}")) == [413]


def test_broken_http_gets_one_4xx(api):
    hidden = b"GET /healthz HTTP/1.1\r\nHost: x\r\n\r\n"
    in_cinders_form = {
        post(api, "Transfer-Encoding: chunked", b"%x\r\n%s\r\n0\r\n\r\n" % (len(hidden), hidden)): 411,
        post(api, f"Content-Length: {'0' * 5000}1", b"1"): 400,
        post(api, f"One: {'x' * 9000}\r\nTwo: {'x' * 9000}"): 413,
        get(b"/", b"HTTP/2.0"): 400,
        get(b"http://x/healthz"): 400,
        get(b"http://xn--/"): 400,
        get(b"//["): 401,
        get(b"/").replace(b"GET", b"PATCH"): 405,
    }
    in_plain_text = [
        post(api, "Transfer-Encoding: gzip"),
        post(api, "Content-Length: -1", hidden),
        post(api, "Content-Length: 0\r\nContent-Length: 1", hidden),
        post(api, "Long: " + "x" * 20_000),
        post(api, "\r\n".join(["Many: x"] * 64)),
        get(b"/" + b"x" * 20_000),
        get(b"/\xff"),
        get(b"/").replace(b"GET", b"BREW"),
        b"GET / HTTP/1.1\r\n\r\n",
        b"GET / HTTP/1.1\r\n folded\r\nHost: x\r\n\r\n",
        b"\x16\x03\x01\n",
    ]
    for data, status in in_cinders_form.items():
        answer = exchange(api, data)
        assert statuses_in(answer) == [status] and b'{"code":%d,' % status in answer, data[:200]
    for data in in_plain_text:
        answer = exchange(api, data)
        assert statuses_in(answer) == [400] and b"Content-Type: text/plain" in answer, data[:200]


def test_body_that_is_cut_short_makes_nothing(api):
    with connect(api) as connection:
        connection.sendall(post(api, "Content-Length: 50", b'{"volume": {"size": 1, "name": "cut"}}'))
        connection.shutdown(socket.SHUT_WR)
        assert connection.recv(1) == b""
    assert api.manager.list_volumes(name="cut") == []


def test_broken_http_is_logged_without_its_text(api, caplog):
    caplog.set_level(logging.DEBUG)
    token = api.alice.token
    for data in (get(f"/?{token} x".encode()), post(api, f"Authorization: Bearer {token}\0")):
        assert raw(api, data) == [400]
    assert caplog.text.count("not valid HTTP") == 2 and token[:12] not in caplog.text


def test_header_with_underscores_does_not_pass_for_the_one_with_dashes(api):
    assert api.stranger.get("/v3/volumes", headers={"X_Auth_Token": api.alice.token}).status == 401
