"""Reads a configuration file, and checks all of it."""

from capacity.config.loader import inspect, load
from capacity.config.values import BackendConfig, Config

__all__ = ["BackendConfig", "Config", "inspect", "load"]
