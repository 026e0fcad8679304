"""`capacity agent`: serves this host's backends to the managers that share its ledger."""

from capacity.agent.service import run

__all__ = ["run"]
