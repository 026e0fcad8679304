"""Who is asking."""

from typing import NamedTuple

ADMIN = "admin"
MEMBER = "member"


class Principal(NamedTuple):
    #: Keystone's id of the user or, for one of our tokens, its id.
    user: str
    #: The tenant that it acts as.
    project: str
    roles: frozenset[str]
    #: Only Keystone's users have one.
    name: str | None = None
    #: Of the service that asks for the user, if one does.
    service_roles: frozenset[str] = frozenset()

    @property
    def actor(self) -> str:
        """As a volume's history names it."""
        return f"token {self.user}" if self.name is None else f"user {self.user} ({self.name})"


def keystone_user(actor: str | None) -> str | None:
    """The id in an `actor`."""
    kind, _, rest = (actor or "").partition(" ")
    return rest.partition(" ")[0] if kind == "user" else None
