"""Who is asking."""

from typing import NamedTuple

ADMIN = "admin"
MEMBER = "member"


class Principal(NamedTuple):
    #: For one of our tokens, its id.
    user: str
    #: The tenant that it acts as.
    project: str
    roles: frozenset[str]

    @property
    def actor(self) -> str:
        """As a volume's history names it."""
        return f"token {self.user}"
