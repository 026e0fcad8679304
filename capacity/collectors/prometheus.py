"""Reads the load of pools and volumes from Prometheus."""

import base64
import http.client
import json
import re
import ssl
import time
from collections.abc import Collection, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, quote, urlencode, urlsplit

from oslo_config import cfg

from capacity.collectors.base import BaseCollector, Upkeep
from capacity.drivers.base import PathOpt
from capacity.errors import BackendError, ConfigError, describe
from capacity.model.load import Load

MAX_ANSWER_BYTES = 64 << 20

_UNITS = {"iops": "operations a second", "throughput": "MB a second"}
_TOKEN = re.compile(r"[!-~]+")


def _query_options(metric: str, unit: str) -> list[cfg.Opt]:
    return [
        cfg.StrOpt(f"{metric}_pool_query", help=f"PromQL for each pool's {unit}."),
        cfg.StrOpt(f"{metric}_volume_query", help=f"PromQL for each volume's {unit}."),
        cfg.StrOpt(
            f"{metric}_capacity_query",
            help=f"PromQL for the {unit} that each pool can bear. Without it, the pool's declared total is used.",
        ),
    ]


class PrometheusCollector(BaseCollector):
    options = [
        # Secret, since people paste addresses that hold a password.
        cfg.StrOpt("url", required=True, secret=True, help="The server, such as http://127.0.0.1:9090."),
        cfg.StrOpt("username", help="For basic authentication."),
        cfg.StrOpt("password", secret=True, help="For basic authentication."),
        PathOpt("token_file", help="A file with a bearer token. It is read for each query."),
        PathOpt("ca_file", help="The certificates to trust for https, in place of the system's."),
        cfg.FloatOpt("timeout", default=10, min=0.1, max=600, help="Seconds allowed for one round of queries."),
        cfg.StrOpt("pool_label", default="pool", help="The label that holds a pool's name."),
        cfg.StrOpt("volume_label", default="volume_id", help="The label that holds a volume's id."),
        *(option for metric, unit in _UNITS.items() for option in _query_options(metric, unit)),
    ]

    def __init__(self, name: str, conf: Any, upkeep: Upkeep) -> None:
        super().__init__(name, conf, upkeep)
        self._url = _checked_url(conf.url)
        if not self.metrics():
            raise ConfigError("needs queries: set iops_pool_query and iops_volume_query, or those for throughput")
        for metric in self.metrics():
            if not (self._query(f"{metric}_pool_query") and self._query(f"{metric}_volume_query")):
                raise ConfigError(f"needs both {metric}_pool_query and {metric}_volume_query")
        if bool(conf.username) != bool(conf.password) or (conf.username and conf.token_file):
            raise ConfigError("takes either username with password, or token_file")

    def metrics(self) -> Collection[str]:
        kinds = ("pool", "volume", "capacity")
        return [metric for metric in _UNITS if any(self._query(f"{metric}_{kind}_query") for kind in kinds)]

    def collect(self) -> Mapping[str, Load]:
        deadline_s = time.monotonic() + self.conf.timeout
        return {
            metric: Load(
                pools=self._measure(f"{metric}_pool_query", self.conf.pool_label, deadline_s),
                volumes=self._measure(f"{metric}_volume_query", self.conf.volume_label, deadline_s),
                capacities=self._measure(f"{metric}_capacity_query", self.conf.pool_label, deadline_s),
            )
            for metric in self.metrics()
        }

    def _query(self, option: str) -> str:
        return getattr(self.conf, option) or ""

    def _measure(self, option: str, label: str, deadline_s: float) -> dict[str, float]:
        if not (query := self._query(option)):
            return {}
        try:
            return _by_label(*self._get(query, deadline_s), label)
        except TimeoutError:
            cause = f"no answer within {self.conf.timeout:g} s"
        except http.client.HTTPException as error:
            # Its text would repeat the server's words.
            cause = f"the answer is not valid HTTP ({type(error).__name__})"
        except (OSError, BackendError) as error:
            cause = describe(error)
        raise BackendError(f"{option} at {self._url.netloc}: {cause}")

    def _get(self, query: str, deadline_s: float) -> tuple[int, bytes]:
        # http.client follows no redirect and uses no proxy, so credentials reach this server alone.
        path = quote(self._url.path.rstrip("/"), safe="/%") + "/api/v1/query?" + urlencode({"query": query})
        with closing(self._connection(_left_s(deadline_s))) as connection:
            connection.request("GET", path, headers=self._credentials())
            sock, body = connection.sock, bytearray()
            with connection.getresponse() as response:
                while not response.isclosed():
                    # Set anew for each read, or a trickle could go on for ever.
                    sock.settimeout(_left_s(deadline_s))
                    if not (chunk := response.read1(1 << 16)):
                        break
                    body += chunk
                    if len(body) > MAX_ANSWER_BYTES:
                        raise BackendError(f"the answer is over {MAX_ANSWER_BYTES >> 20} MiB: drop labels with sum by")
                return response.status, bytes(body)

    def _connection(self, timeout_s: float) -> http.client.HTTPConnection:
        if self._url.scheme == "http":
            return http.client.HTTPConnection(self._url.netloc, timeout=timeout_s)
        try:
            context = ssl.create_default_context(cafile=self.conf.ca_file or None)
        except OSError as error:
            raise BackendError(f"ca_file {self.conf.ca_file} can't be used: {describe(error)}") from error
        return http.client.HTTPSConnection(self._url.netloc, timeout=timeout_s, context=context)

    def _credentials(self) -> dict[str, str]:
        if self.conf.username:
            pair = f"{self.conf.username}:{self.conf.password}"
            return {"Authorization": f"Basic {base64.b64encode(pair.encode()).decode()}"}
        if not self.conf.token_file:
            return {}
        token = Path(self.conf.token_file).read_text("utf-8-sig", errors="replace").strip()
        # http.client would refuse it too, but with the token in its message.
        if not _TOKEN.fullmatch(token):
            raise BackendError(f"{self.conf.token_file} must hold the token and nothing else")
        return {"Authorization": f"Bearer {token}"}


def _checked_url(text: str) -> SplitResult:
    if "@" in text:
        raise ConfigError("url must hold no credentials: set username and password")
    try:
        url = urlsplit(text)
        valid = url.scheme in ("http", "https") and url.hostname and url.port != 0 and not (url.query or url.fragment)
    except ValueError:
        valid = False
    if not valid:
        raise ConfigError("url must look like http://127.0.0.1:9090 or https://host/prefix")
    return url


def _left_s(deadline_s: float) -> float:
    if (left_s := deadline_s - time.monotonic()) <= 0:
        raise TimeoutError
    return left_s


def _by_label(status: int, body: bytes, label: str) -> dict[str, float]:
    # Prometheus sends JSON only with these statuses. Any other body may be a proxy's page that quotes our credentials.
    if status not in (200, 400, 422, 503):
        raise BackendError(f"HTTP {status} {http.client.responses.get(status, '')}")
    try:
        answer = json.loads(body)
        if answer["status"] != "success":
            raise BackendError(f"{answer['error']:.300}")
        # A store that didn't answer is only a warning, and its pools would then look idle.
        if warnings := answer.get("warnings"):
            raise BackendError(f"the answer may be partial, since it came with a warning: {warnings[0]:.300}")
        if answer.get("isPartial"):
            raise BackendError("the server says that the answer is partial")
        if answer["data"]["resultType"] != "vector":
            raise BackendError(f"the result is a {answer['data']['resultType']:.20}, not one value for each {label}")
        series = [(each["metric"].get(label), float(each["value"][1])) for each in answer["data"]["result"]]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise BackendError(f"the answer (HTTP {status}) is not that of a Prometheus server") from None
    values: dict[str, float] = {}
    for name, value in series:
        if name in values:
            raise BackendError(f"several series have {label}={name!r:.80}: write sum by ({label}) (...)")
        if isinstance(name, str):
            values[name] = value
    if series and not values:
        raise BackendError(f"no series has the label {label!r}")
    return values
