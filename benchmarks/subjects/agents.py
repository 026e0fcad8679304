"""Many agents in one process, each with its own configuration, connections and threads."""

import threading

from benchmarks.subjects.base import Subject
from capacity import config
from capacity.agent.service import serve


class Agents(Subject):
    def __init__(self, configs: list[str]) -> None:
        super().__init__()
        never = threading.Event()
        for path in configs:
            threading.Thread(target=serve, args=(config.load(path), never.wait), daemon=True).start()
