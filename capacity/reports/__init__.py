"""Asks the backends, folds their answers into the ledger, and keeps this process's picture of the pools."""

from capacity.reports.board import Board
from capacity.reports.reporter import Reporter

__all__ = ["Board", "Reporter"]
