"""One volume's export, and its reader."""

import contextlib
import email
import socket
import ssl
import subprocess
import threading

import mock
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from capacity import config, errors
from capacity.backends import transfer
from capacity.backends.transfer import Network
from capacity.manager import admin
from capacity.units import MIB
from tests.support.databases import free_port
from tests.support.site import eventually

SIZE = 5 * MIB + 4100


def network(site, **options):
    return Network(config.load(site.write({"transport_url": "fake:/", **options}, a=1)), [("127.0.0.1", 1)])


def chunks_of(data):
    return [(at, data[at : at + MIB]) for at in range(0, len(data), MIB) if data[at : at + MIB].strip(b"\0")]


def export(net, data, then=lambda: None):
    @contextlib.contextmanager
    def read(tick):
        def chunks():
            for at in range(0, len(data), MIB):
                yield from ((at, chunk) for _, chunk in chunks_of(data[at : at + MIB]))
                tick(min(len(data), at + MIB), MIB)
            then()

        yield chunks()

    return net.export(read, len(data), None, None)


def fetched(net, ticket):
    with net.fetch(ticket, lambda _: None) as chunks:
        return list(chunks)


def test_the_reader_gets_the_very_chunks_that_the_source_read(site):
    net = network(site)

    @settings(max_examples=20, derandomize=True, deadline=None, database=None)
    @given(
        st.lists(
            st.tuples(
                st.sampled_from([0, 4095, MIB - 1, MIB, 3 * MIB + 8192, SIZE - 1]), st.sampled_from([1, 5000, 2 * MIB])
            )
        )
    )
    def check(writes):
        data = bytearray(SIZE)
        for offset, count in writes:
            data[offset : offset + count] = b"x" * min(count, SIZE - offset)
        # With a sign of life after every chunk of zeros.
        with mock.patch.object(transfer, "_QUIET_S", 0), export(net, bytes(data)) as offered:
            assert fetched(net, offered.ticket) == chunks_of(bytes(data))

    check()


def test_only_its_own_key_opens_an_export_and_only_once(site):
    net = network(site)
    with export(net, b"one") as one, export(net, b"two") as two:
        place = one.ticket["address"], one.ticket["port"]
        with pytest.raises(errors.BackendError, match="can't be fetched"):
            fetched(net, {**one.ticket, "key": two.ticket["key"]})
        trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE
        for wrap in (trusting.wrap_socket, lambda plain: plain):
            answer = b""
            with contextlib.suppress(OSError), wrap(socket.create_connection(place, 60)) as keyless:
                keyless.sendall(b"GET / HTTP/1.0\r\n\r\n")
                answer = keyless.recv(1000)
            assert b"HTTP" not in answer
        with socket.create_connection(place, 60):
            assert fetched(net, one.ticket) == [(0, b"one")]
        with pytest.raises(errors.BackendError, match="refused"):
            fetched(net, one.ticket)
    with pytest.raises(errors.BackendError, match="refused"):
        fetched(net, two.ticket)


@pytest.mark.servers
def test_it_is_plain_https_that_curl_can_read(site):
    with export(network(site), bytes(8192) + b"data") as offered:
        (key := site.folder / "key.pem").write_text(offered.ticket["key"])
        command = ["curl", "-sik", "--noproxy", "*", "--cert", key, f"https://127.0.0.1:{offered.ticket['port']}/"]
        answer = subprocess.run(command, capture_output=True, timeout=60).stdout
    (part,) = email.message_from_bytes(answer.partition(b"\r\n")[2]).get_payload()
    assert (part["Content-Range"], part.get_payload()) == ("bytes 8192-8195/8196", "data")


def test_an_answer_that_breaks_off_or_stalls_is_never_taken_for_zeros(site):
    net, resumed = network(site), threading.Event()
    with export(net, b"data", then=mock.Mock(side_effect=errors.BackendError("bad sector"))) as offered:
        with pytest.raises(errors.BackendError, match="broke off"):
            fetched(net, offered.ticket)
        with pytest.raises(errors.BackendError, match="bad sector"):
            eventually(offered.raise_if_failed)
    with export(net, b"data", then=lambda: resumed.wait(60)) as offered:
        with pytest.raises(errors.BackendError, match="timed out"):
            fetched(network(site, rpc_response_timeout=0.1), offered.ticket)
        resumed.set()


def test_exports_keep_to_the_configured_ports(site):
    net = network(site, transfer_ports=(port := free_port()), transfer_address="127.0.0.1")
    with export(net, b"one") as first:
        assert first.ticket["port"] == port
        with pytest.raises(errors.BackendError, match="transfer_ports"), export(net, b"two"):
            pass


@pytest.mark.parametrize(
    ("option", "value", "text"),
    [
        ("transfer_ports", "9-1", "lower port first"),
        ("transfer_ports", "70000", "like 49152-49215"),
        ("transfer_address", "storage1", "transfer_address"),
        ("transfer_address", "0.0.0.0", "own addresses"),
        ("transfer_address", "192.0.2.1", "can't listen on 192.0.2.1"),
    ],
)
def test_config_check_names_a_wrong_address_or_range(site, option, value, text):
    read, problems = config.inspect(site.write({"transport_url": "fake:/", option: value}, a=1))
    (problem,) = problems + admin.check_config(read)
    assert text in problem


def test_config_check_names_the_missing_program(site):
    read = config.load(site.write({"transport_url": "fake:/"}, a=1))
    with mock.patch("shutil.which", return_value=None):
        (problem,) = admin.check_config(read)
    assert "for moves between hosts, the program openssl is missing" in problem
