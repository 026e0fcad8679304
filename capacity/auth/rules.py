"""Who may do what, as oslo.policy rules. Run as a module, it prints etc/policy.yaml.sample."""

import functools
import os
import re
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path

from oslo_config import cfg
from oslo_policy import policy

from capacity.auth.principal import ADMIN, MEMBER, Principal
from capacity.config import Config
from capacity.errors import ConfigError
from capacity.plugins import did_you_mean


class Rule(StrEnum):
    ADMIN = "admin"
    OWNER = "admin_or_owner"
    READER = "admin_or_reader"
    CREATE = "volume:create"
    GET = "volume:get"
    UPDATE = "volume:update"
    EXTEND = "volume:extend"
    DELETE = "volume:delete"
    MIGRATE = "volume:migrate"
    RETYPE = "volume:retype"
    RESERVE = "volume:reserve"
    ATTACH = "volume:attach"
    MANAGE = "volume:manage"
    RESET_STATUS = "volume:reset_status"
    CREATE_SNAPSHOT = "snapshot:create"
    GET_SNAPSHOT = "snapshot:get"
    UPDATE_SNAPSHOT = "snapshot:update"
    DELETE_SNAPSHOT = "snapshot:delete"
    OFFER = "transfer:create"
    ACCEPT = "transfer:accept"
    GET_TYPES = "type:get"
    MANAGE_TYPES = "type:manage"
    GET_QUOTA = "quota:get"
    SET_QUOTA = "quota:set"
    ALL_TENANTS = "all_tenants"
    DETAILS = "details"
    SERVICES = "services"
    POOLS = "scheduler:pools"
    ACTIONS = "scheduler:actions"
    DRY_RUN = "scheduler:dry_run"
    METRICS = "metrics"
    DASHBOARD = "dashboard"


_ADMIN, _OWNER, _READER = (f"rule:{rule}" for rule in (Rule.ADMIN, Rule.OWNER, Rule.READER))
_ITS = "project_id:%(project_id)s"
DEFAULTS = {
    Rule.ADMIN: ("role:admin", "A token that was made with --admin, or Keystone's role admin in any project."),
    Rule.OWNER: (f"{_ADMIN} or (role:member and {_ITS})", "An admin, or a member of the tenant whose thing it is."),
    Rule.READER: (f"{_OWNER} or (role:reader and {_ITS})", "Those, or a reader of that tenant."),
    Rule.CREATE: (_OWNER, "Create a volume."),
    Rule.GET: (_READER, "List and show volumes, their metadata and their transfers."),
    Rule.UPDATE: (_OWNER, "Change a volume's name, description, metadata and flags."),
    Rule.EXTEND: (_OWNER, "Extend a volume."),
    Rule.DELETE: (_OWNER, "Delete a volume."),
    Rule.MIGRATE: (_ADMIN, "Move a volume to another pool."),
    Rule.RETYPE: (f"rule:{Rule.CREATE}", "Give a volume another type, for which it may have to move."),
    Rule.RESERVE: (f"rule:{Rule.UPDATE}", "Reserve a volume for an attach, and end that."),
    Rule.ATTACH: (
        f"{_ADMIN} or ({_OWNER} and service_roles:service)",
        "Attach and detach a volume, and read its holders' hosts and how to connect to it, which may be a secret.",
    ),
    Rule.MANAGE: (_ADMIN, "Put what is on a backend on record as a volume or snapshot, and take that off the record."),
    Rule.RESET_STATUS: (_ADMIN, "End a volume's reservation or transfer by setting its status."),
    Rule.CREATE_SNAPSHOT: (f"rule:{Rule.CREATE}", "Take a snapshot."),
    Rule.GET_SNAPSHOT: (f"rule:{Rule.GET}", "List and show snapshots and their metadata."),
    Rule.UPDATE_SNAPSHOT: (f"rule:{Rule.UPDATE}", "Change a snapshot's name, description and metadata."),
    Rule.DELETE_SNAPSHOT: (f"rule:{Rule.DELETE}", "Delete a snapshot."),
    Rule.OFFER: (f"rule:{Rule.DELETE}", "Offer a volume to another tenant, and withdraw that."),
    Rule.ACCEPT: (f"rule:{Rule.CREATE}", "Accept such an offer, with its key."),
    Rule.GET_TYPES: ("@", "List and show volume types and zones."),
    Rule.MANAGE_TYPES: (_ADMIN, "Create, change and delete volume types, and see and use all private ones."),
    Rule.GET_QUOTA: (_READER, "Show a tenant's quota and use."),
    Rule.SET_QUOTA: (_ADMIN, "Set or lift a tenant's quota, or the default one."),
    Rule.ALL_TENANTS: (_ADMIN, "Find other tenants and their volumes. Each action's own rule applies as well."),
    Rule.DETAILS: (_ADMIN, "Read a volume's pool and causes, every extra spec, and the full text of errors."),
    Rule.SERVICES: (_ADMIN, "List the backends as services and hosts, and disable or enable them."),
    Rule.POOLS: (_ADMIN, "List the pools and their capabilities."),
    Rule.ACTIONS: (_ADMIN, "List and show the scheduler's decisions, for all tenants."),
    Rule.DRY_RUN: (_ADMIN, "Ask where a volume would go, and read each pool's verdict."),
    Rule.METRICS: (_ADMIN, "Read /metrics."),
    Rule.DASHBOARD: (_ADMIN, "Read /ui, which shows the pools, and all tenants' work and decisions."),
}

# The last two change nothing, as no rule here has a scope or an older default.
_SECTION_OPTIONS = ("policy_file", "policy_dirs", "enforce_scope", "enforce_new_defaults")
_REMOTE_CHECK = re.compile(r"(?:^|[\s(])https?:")


class Rules:
    """Read once, so that a file that is being edited never decides anything."""

    def __init__(self, config: Config) -> None:
        texts = {rule.value: text for rule, (text, _) in DEFAULTS.items()}
        files = list(_files(config))
        for file in files:
            texts |= _read(file)
        rules = policy.Rules.from_dict(texts)
        # Without a file's name, older versions of oslo.policy search for a file, though they won't read it.
        self._enforcer = policy.Enforcer(cfg.ConfigOpts(), policy_file=os.devnull, rules=rules, use_conf=False)
        self.allow = functools.lru_cache(maxsize=4096)(self._allow)
        self._check(texts, ", ".join(map(str, files)))

    def _allow(self, rule: str, principal: Principal, owner: str) -> bool:
        """`owner` is the tenant that the thing belongs to."""
        caller = {"user_id": principal.user, "project_id": principal.project, "is_admin": ADMIN in principal.roles}
        caller |= {"roles": sorted(principal.roles), "service_roles": sorted(principal.service_roles)}
        return bool(self._enforcer.enforce(str(rule), {"project_id": owner}, caller))

    def _check(self, texts: dict[str, str], where: str) -> None:
        used = {name for text in texts.values() for name in re.findall(r"rule:([^\s)]+)", text)}
        for name in sorted(texts.keys() - set(Rule) - used):
            raise ConfigError(f"{where}: there is no rule {name!r}{did_you_mean(name, list(Rule))}")
        for name in sorted(used - texts.keys()):
            raise ConfigError(f"{where}: rule:{name} is not defined{did_you_mean(name, texts)}")
        for name, text in texts.items():
            # oslo.policy turns what it can't parse into "!", and finds other faults only when it gets to them.
            try:
                for roles in ({MEMBER}, {ADMIN, MEMBER}):
                    self._allow(name, Principal("someone", "one", frozenset(roles)), "other")
                readable = "!" in text or "!" not in str(self._enforcer.rules[name])
            except (SyntaxError, ValueError, TypeError, RecursionError):
                readable = False
            if not readable:
                raise ConfigError(f"{where}: the rule {name!r} can't be read, or refers to itself: {text}")


def _files(config: Config) -> Iterator[Path]:
    """In order: a later file's rule replaces an earlier one's."""
    section = config.foreign.get("oslo_policy", {})
    for option in sorted(section.keys() - _SECTION_OPTIONS):
        raise ConfigError(f"{config.place('oslo_policy', option)}: only policy_file and policy_dirs are supported")
    paths = {
        option: config.path.parent / Path(text.replace("$$", "$")).expanduser()
        for option, text in section.items()
        if text
    }
    if config.conf.api.policy_file:
        if "policy_file" in paths:
            raise ConfigError(f"{config.place('oslo_policy', 'policy_file')}: [api] sets policy_file too; keep one")
        yield Path(config.conf.api.policy_file)
    if "policy_file" in paths:
        yield paths["policy_file"]
    if folder := paths.get("policy_dirs"):
        try:
            yield from sorted(file for file in folder.iterdir() if not file.name.startswith("."))
        except OSError as error:
            raise ConfigError(f"{config.place('oslo_policy', 'policy_dirs')}: {folder}: {error.strerror}") from None


def _read(file: Path) -> dict[str, str]:
    try:
        texts: object = policy.parse_file_contents(file.read_bytes())
    except OSError as error:
        raise ConfigError(f"the policy file {file} can't be read: {error.strerror}") from None
    except ValueError as error:
        raise ConfigError(f"{file} is not YAML: {' '.join(str(error).split())}") from None
    if not isinstance(texts, dict):
        raise ConfigError(f'{file} must hold lines like "volume:create": "role:admin"')
    for name, text in texts.items():
        # A missing value, or an unquoted !, would be read as "everyone".
        if not (isinstance(name, str) and isinstance(text, str) and text):
            raise ConfigError(f'{file}: the rule {name!r} needs a text in quotes; "@" is everyone, and "!" no one')
        if _REMOTE_CHECK.search(text):
            raise ConfigError(f"{file}: the rule {name!r} asks another server, which is not supported")
    return texts


def sample() -> str:
    head = (
        "# The API's built-in rules, in oslo.policy's language. To change some, put them in a file, name it in\n"
        "# [api] policy_file, and restart the service.\n"
        "# A caller has project_id (its token's tenant), user_id (its token's id) and the role member.\n"
        "# An admin has the role admin too. With Keystone these are the user's, and service_roles\n"
        "# has the roles of an X-Service-Token.\n"
        "# %(project_id)s is the tenant that the volume or quota belongs to.\n"
    )
    return head + "".join(f'\n# {about}\n#"{rule}": "{text}"\n' for rule, (text, about) in DEFAULTS.items())


if __name__ == "__main__":
    print(sample(), end="")
