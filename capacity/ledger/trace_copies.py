"""The copies of each host's trace files, in parts that hold whole lines."""

import zlib
from collections.abc import Collection, Iterator
from typing import NamedTuple

import sqlalchemy as sa

from capacity.ledger.clock import NOW, to_us
from capacity.ledger.database import Database, chunks
from capacity.ledger.schema import trace_files as files
from capacity.ledger.schema import trace_parts as parts

#: A file that hasn't grown for so long is dropped. Nothing else would clear up after a host that has gone.
KEPT_S = 90 * 86400
_PAGE = 64


class CopiedFile(NamedTuple):
    id: str
    folder: str
    number: int
    size_bytes: int = 0
    changed_us: int = 0


def of_folder(tx: sa.Connection, folder: str) -> dict[str, CopiedFile]:
    return {row.id: CopiedFile(*row) for row in tx.execute(sa.select(files).where(files.c.folder == folder))}


def of_others(tx: sa.Connection, own_folder: str) -> list[CopiedFile]:
    """Each folder's oldest first."""
    query = sa.select(files).where(files.c.folder != own_folder).order_by(files.c.folder, files.c.number)
    return [CopiedFile(*row) for row in tx.execute(query)]


def append(tx: sa.Connection, file: CopiedFile, lines: bytes, streams: Collection[str]) -> bool:
    """After the size that `file` shows. False if another process has got there first."""
    if not file.size_bytes and not tx.execute(sa.select(files.c.id).where(files.c.id == file.id)).first():
        tx.execute(sa.insert(files).values(file._asdict()))
    unchanged = sa.update(files).where(files.c.id == file.id, files.c.size_bytes == file.size_bytes)
    if not tx.execute(unchanged.values(size_bytes=file.size_bytes + len(lines), changed_us=NOW)).rowcount:
        return False
    part = {"streams": sorted(streams), "data": zlib.compress(lines, 1)}
    tx.execute(sa.insert(parts).values(file_id=file.id, start_bytes=file.size_bytes, **part))
    return True


def drop(tx: sa.Connection, file_ids: Collection[str]) -> None:
    """These, and every file that is too old."""
    old = tx.execute(sa.select(files.c.id).where(files.c.changed_us < NOW - to_us(KEPT_S))).scalars()
    for chunk in chunks(sorted({*file_ids, *old})):
        tx.execute(sa.delete(files).where(files.c.id.in_(chunk)))
        tx.execute(sa.delete(parts).where(parts.c.file_id.in_(chunk)))


def read(db: Database, file: CopiedFile, backward: bool, stream: str) -> Iterator[bytes]:
    """Its parts, fetched as they are needed. With a `stream`, only those that may have a line of it."""
    query = sa.select(parts.c.start_bytes, parts.c.data).where(parts.c.file_id == file.id).limit(_PAGE)
    query = query.order_by(parts.c.start_bytes.desc() if backward else parts.c.start_bytes)
    if stream:
        query = query.where(sa.type_coerce(parts.c.streams, sa.Text).contains(stream, autoescape=True))

    def page_past(tx: sa.Connection, start_bytes: int) -> list[tuple[int, bytes]]:
        past = parts.c.start_bytes < start_bytes if backward else parts.c.start_bytes > start_bytes
        return [(start, data) for start, data in tx.execute(query.where(past))]

    position = file.size_bytes if backward else -1
    while page := db.read(page_past, position):
        position = page[-1][0]
        yield from (zlib.decompress(data) for _, data in page)
