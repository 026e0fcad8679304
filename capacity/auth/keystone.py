"""Validates Keystone's tokens, through keystonemiddleware."""

from collections.abc import Iterable
from wsgiref.types import StartResponse, WSGIEnvironment

import webob
from keystoneauth1 import exceptions, loading
from keystonemiddleware import auth_token
from oslo_config import cfg

from capacity.auth.principal import Principal
from capacity.config import Config
from capacity.config.options import KEYSTONE
from capacity.errors import ConfigError, IdentityUnavailable, InvalidRequest, describe
from capacity.plugins import did_you_mean

# By default it waits for ever, and each request that waits holds a thread.
_DEFAULTS = {"http_connect_timeout": 5, "http_request_max_retries": 1}
_UNSUPPORTED = {
    "auth_section": "put those options into this section",
    "auth_uri": "use www_authenticate_uri",
    "cache": "use memcached_servers",
    "use_oslo_cache": "use memcached_servers",
}


class Keystone:
    def __init__(self, config: Config) -> None:
        """Nothing is sent until the first token comes."""
        conf = _options(config)
        #: For a 401's challenge.
        self.uri: str = conf[KEYSTONE].www_authenticate_uri or conf[KEYSTONE].auth_url
        # With a delayed decision, a Keystone that is away would look like a bad token.
        for option, value in (("www_authenticate_uri", self.uri), ("delay_auth_decision", False)):
            conf.set_override(option, value.replace("$", "$$") if isinstance(value, str) else value, KEYSTONE)
        try:
            self._middleware = auth_token.AuthProtocol(_accept, {"oslo_config_config": conf})
        except (exceptions.ClientException, auth_token.ConfigurationError, OSError) as error:
            raise ConfigError(f"{config.place(KEYSTONE, 'auth_type')}: {error}") from None

    def authenticate(self, token: str, service_token: str | None, method: str, path: str) -> Principal | None:
        """The method and path are for an application credential's access rules."""
        # A request of our own making, so that no other header of the client's can pass for the middleware's.
        headers = {"X-Auth-Token": token} | ({"X-Service-Token": service_token} if service_token else {})
        request = webob.Request.blank("/", {"REQUEST_METHOD": method, "PATH_INFO": path}, headers=headers)
        try:
            status = request.get_response(self._middleware).status_code
        except exceptions.ClientException as error:
            raise IdentityUnavailable(f"Keystone can't be asked: {describe(error)}") from error
        if status == 401:
            return None
        if status != 200:
            raise IdentityUnavailable(f"Keystone doesn't answer, or refuses the user of [{KEYSTONE}]")
        checked = request.environ["keystone.token_auth"]
        if not (user := checked.user).project_id:
            raise InvalidRequest("the token must be scoped to a project")
        service_roles = _roles(checked.service.role_names) if service_token else frozenset()
        return Principal(user.user_id, user.project_id, _roles(user.role_names), user.username or "", service_roles)


def _accept(environ: WSGIEnvironment, start_response: StartResponse) -> list[bytes]:
    start_response("200 OK", [])
    return []


def _roles(names: Iterable[str]) -> frozenset[str]:
    return frozenset(name.lower() for name in names)


def _options(config: Config) -> cfg.ConfigOpts:
    section, conf = config.foreign[KEYSTONE], cfg.ConfigOpts()
    conf([], project="capacity", default_config_files=[], default_config_dirs=[], use_env=False)
    if not (auth_type := section.get("auth_type") or section.get("auth_plugin")):
        raise ConfigError(f"{config.place(KEYSTONE, 'auth_type')}: is required, and is usually password")
    try:
        options = [*dict(auth_token.list_opts())[KEYSTONE], *loading.get_auth_plugin_conf_options(auth_type)]
    except exceptions.NoMatchingPlugin:
        raise ConfigError(f"{config.place(KEYSTONE, 'auth_type')}: there is no such plugin; try password") from None
    conf.register_opts(options, KEYSTONE)
    for option, value in _DEFAULTS.items():
        conf.set_default(option, value, KEYSTONE)
    older = {str(old.name).replace("-", "_"): each.dest for each in options for old in each.deprecated_opts}
    known = older | {each.dest: each.dest for each in options}
    for option, text in section.items():
        place = config.place(KEYSTONE, option)
        if option in _UNSUPPORTED:
            raise ConfigError(f"{place}: is not supported; {_UNSUPPORTED[option]}")
        if option not in known:
            raise ConfigError(f"{place}: unknown option{did_you_mean(option, known)}")
        given = str(config.path.resolve().parent / text) if option.endswith("file") else text
        try:
            conf.set_override(known[option], given, KEYSTONE)
        except ValueError as error:
            raise ConfigError(f"{place}: {error}") from None
    if not getattr(conf[KEYSTONE], "auth_url", None):
        raise ConfigError(f"{config.place(KEYSTONE, 'auth_url')}: is required")
    return conf
