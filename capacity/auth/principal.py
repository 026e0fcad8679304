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
