"""Real processes that start quickly, because they are forked from one that has done the imports."""

import contextlib
import multiprocessing

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["pytest", "mock", "alembic.command", "psycopg", "pymysql", "capacity.manager", "capacity.scheduler.engine"]
    + [f"sqlalchemy.dialects.{name}" for name in ("sqlite", "postgresql", "mysql")]
    + ["capacity.flows.common.tasks"]
)


@contextlib.contextmanager
def running(target, *args, count=1):
    processes = [CONTEXT.Process(target=target, args=args) for _ in range(count)]
    for process in processes:
        process.start()
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.join()
