"""Ceph's commands, bound to one cluster, user, pool and namespace."""

import json
import re
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, Self

import tenacity

from capacity.drivers.command import CommandCrashed, CommandFailed, Process, Runner
from capacity.errors import AccessDenied, BackendError, OutcomeUnknown

#: For a pool, a namespace or an image. `rbd` reads / and @ in a name as a pool and a snapshot.
NAME = r"[^/@\x00-\x1f]+"
COMMANDS_AT_ONCE = 8
#: Mere warnings, as of a socket that this user can't make.
NOISE = re.compile(r"asok|admin_socket|log file")
_DENIED = re.compile(r"permission denied|operation not permitted|access denied|unable to find a keyring", re.I)
# The status is 2 as well for a missing pool, namespace or keyring, so only these words show what is absent.
_ABSENT = re.compile(r"(error (opening image|stat-ing|removing|getting) .*|(delete|remove) error): \(2\) ")
# Ceph 18 prints these bare, which is not JSON.
_STRING_OR_NOT_A_NUMBER = re.compile(r'("(?:[^"\\]|\\.)*")|-?\b(?:inf|nan)\b')
#: Ceph's programs now and then abort inside librados. One that changes nothing can be run again.
_query = tenacity.retry(
    retry=tenacity.retry_if_exception_type(CommandCrashed), stop=tenacity.stop_after_attempt(2), reraise=True
)


def is_absent(error: CommandFailed) -> bool:
    """Whether the command reached the pool, and found no such image or object there."""
    return bool(_ABSENT.search(error.stderr))


@dataclass(frozen=True)
class Client:
    runner: Runner
    #: For every command: the arguments that name the cluster and the user, and the settings that we pin.
    access: tuple[str, ...]
    pool: str
    namespace: str

    def within(self, total_s: float) -> Self:
        return replace(self, runner=self.runner.within(total_s))

    def at(self, namespace: str) -> Self:
        return replace(self, namespace=namespace)

    def spec(self, name: str = "") -> str:
        return "/".join(part for part in (self.pool, self.namespace, name) if part)

    def scope(self) -> list[str]:
        """The arguments that lead a command to our pool and namespace."""
        return [f"--pool={self.pool}", *([f"--namespace={self.namespace}"] if self.namespace else []), *self.access]

    def destination(self, name: str) -> list[str]:
        """The arguments that name a command's second image."""
        namespace = [f"--dest-namespace={self.namespace}"] if self.namespace else []
        return [f"--dest-pool={self.pool}", *namespace, f"--dest={name}"]

    @_query
    def ceph(self, *args: str) -> Any:
        text = self._run("ceph", *args, "--format=json", *self.access)
        return json.loads(_STRING_OR_NOT_A_NUMBER.sub(lambda found: found[1] or "null", text))

    def rbd(self, *args: str) -> str:
        return self._run("rbd", *args, *self.scope())

    @_query
    def rbd_json(self, *args: str) -> Any:
        return json.loads(self.rbd(*args, "--format=json") or "{}")

    def rbd_json_all_images(self, *args: str) -> Any:
        """For a command that opens every image. It skips one that is being removed, and then claims to have failed."""
        try:
            return self.rbd_json(*args)
        except CommandFailed as error:
            if error.stdout and "failed: (2) " in error.stderr:
                return json.loads(error.stdout)
            raise

    def start_rbd(self, *args: str) -> AbstractContextManager[Process]:
        return self.runner.start("rbd", *args, *self.scope())

    def find_pool(self, osd_map: Any) -> Any:
        for pool in osd_map["pools"]:
            if pool["pool_name"] == self.pool:
                return pool
        raise BackendError(f"Ceph cluster {osd_map['fsid']} has no pool {self.pool!r}")

    def pool_id(self, osd_map: Any) -> str:
        # A pool's number is never used again, though its name may be.
        return f"rbd:{osd_map['fsid']}:{self.find_pool(osd_map)['pool']}" + (self.namespace and f":{self.namespace}")

    @_query
    def image_id(self, name: str) -> str:
        """Without opening the image. Empty if the name has none."""
        # It is stored behind its length, in four bytes.
        return (self._on_object("get", f"rbd_id.{name}", "-") or "")[4:]

    @_query
    def watchers_of(self, name: str) -> str:
        return self._on_object("listwatchers", name) or ""

    @_query
    def omap_value(self, name: str, key: str) -> str:
        """Empty if the object has no such key."""
        try:
            return self.rados("getomapval", name, key, "-")
        except CommandFailed as error:
            if "No such key" in error.stdout + error.stderr:
                return ""
            raise

    def rados(self, *args: str) -> str:
        return self._run("rados", *args, *self.scope())

    @_query
    def keys_of(self, name: str) -> list[str]:
        return (self._on_object("listomapkeys", name) or "").split()

    def set_flag(self, name: str) -> None:
        """A flag is an empty object in the namespace. An object that is there already stays as it is."""
        try:
            self.rados("create", name)
        except CommandFailed as error:
            if "(17) " not in error.stderr:
                raise

    @_query
    def has_object(self, name: str) -> bool:
        return self._on_object("stat", name) is not None

    def clear_flag(self, name: str) -> None:
        # Also on a full pool, where it would otherwise wait for ever.
        self._on_object("rm", name, "--force-full")

    def _on_object(self, *args: str) -> str | None:
        """The output, or None if there is no such object."""
        try:
            return self.rados(*args)
        except CommandFailed as error:
            if is_absent(error):
                return None
            raise

    def _run(self, *argv: str) -> str:
        try:
            return self.runner.run(*argv)
        except CommandFailed as error:
            # The site's rados_osd_op_timeout ends the wait, but not the request.
            if "(110) " in error.stderr:
                raise OutcomeUnknown(error.detail) from error
            if not is_absent(error) and _DENIED.search(error.stderr):
                raise AccessDenied(
                    f"the Ceph user needs a readable keyring and the rights mon 'profile rbd' and "
                    f"osd 'profile rbd pool={self.pool}': {error}"
                ) from error
            raise
