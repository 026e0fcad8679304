"""Compares the ledger with itself and with what the backends list. Each finding comes with commands that resolve it."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from capacity.accounting import usage
from capacity.backends import tags
from capacity.backends.tags import TagMatch
from capacity.config.values import Config
from capacity.ledger import attachments, checks, claims, connections, trash, volumes
from capacity.ledger.claims import ClaimRow
from capacity.ledger.database import Database
from capacity.ledger.pool_records import PoolRecord
from capacity.ledger.volumes import Among, VolumeRow
from capacity.model import BackendVolume, Finding, Remedy, Snapshot, Status, Volume
from capacity.model.states import ClaimState
from capacity.pools.cache import PoolCache
from capacity.pools.inventory import Inventory, PoolInventory, Scanner, Stray
from capacity.pools.reporter import Reporter
from capacity.recovery import remedies
from capacity.recovery.findings import Findings, about, named, places_text
from capacity.recovery.remedies import RECONCILE, command, finding
from capacity.recovery.stalled_work import MOVING, StalledWork
from capacity.units import MIB, round_up, show_gb

_RECOUNT = Remedy("To work the totals out again from the claims", (command("db recount"),))


@dataclass(eq=False, repr=False)
class Auditor:
    _ledger_id: str
    _config: Config
    _db: Database
    _cache: PoolCache
    _reporter: Reporter
    _scanner: Scanner

    def run(self) -> list[Finding]:
        """Work in flight, and other people's volumes, are no disagreement."""
        self._cache.sync(everything=True)
        # A new ledger has yet to hear of its pools.
        self._reporter.refresh([name for name in self._config.backends if not self._cache.has_figures(name)])
        damage = [
            finding(each.code, "error", f"{each.text}, so the ledger was edited or damaged", [_RECOUNT], *each[2:])
            for each in self._db.read(checks.inconsistencies)
        ]
        inventory = self._scanner.scan()
        faults = {name: self._cache.fault(name) or "" for name in self._config.backends}
        found = _Audit(self._ledger_id, self._db, inventory, faults, self._config.conf.delete_retention).findings()
        return [*damage, *found, *self._shortages(inventory)]

    def _shortages(self, inventory: Inventory) -> Iterator[Finding]:
        """By new figures, since guests write without telling anyone."""
        thin = [each.pool.state for each in inventory.pools.values() if each.pool.state.figures.thin and not each.error]
        self._reporter.refresh({pool.backend for pool in thin if usage.unwritten_bytes([pool])})
        unwritten = functools.cache(
            lambda store: usage.unwritten_bytes(filter(None, map(self._cache.get, self._cache.store_members(store))))
        )
        for pool in filter(None, (self._cache.get(each.name) for each in thin)):
            if text := usage.physical_shortage(pool, unwritten(pool.store)):
                yield finding("nearly_written", "warning", text, remedies.make_room(pool.name), pool.name)


class _Audit(Findings):
    def __init__(
        self, ledger_id: str, db: Database, inventory: Inventory, faults: Mapping[str, str], retention_s: float
    ) -> None:
        super().__init__(db, inventory, reported=set())
        self._retention_s = retention_s
        self._ledger_id = ledger_id
        self._faults = faults

    def findings(self) -> Iterator[Finding]:
        db = self._db
        for volume_id in self._inventory.strays:
            if row := db.read(volumes.get, volume_id):
                strays = self._inventory.claimants_of(volume_id, row.volume.tenant)
                yield from self._elsewhere(row, [stray for stray in strays if not stray.forgotten])
        work = StalledWork(db, self._inventory, self._reported)
        # Worked out first, since one of these may explain why a volume is missing.
        moves = list(work.moves())
        for each in self._inventory.pools.values():
            # Another host's pool is for that host to audit.
            if each.error and each.has_volumes and not each.elsewhere:
                yield self._unreachable(each)
            yield from self._of_pool(each)
        yield from moves
        yield from work.others()
        for claim in db.read(connections.overdue, [connections.State.UNNEEDED]):
            text = (
                f"{places_text([(claim.pool, claim.backend_name)])} may be mapped to a host that no longer has a holder"
            )
            yield about(claim, "leftover_mapping", "warning", text, [RECONCILE])
        for claim in db.read(trash.due, self._retention_s):
            if self.is_unreported(claim) and not self._inventory.pools[claim.pool].can_mark:
                yield from self._unmarked_trash(claim)
        for volume in (row.volume for row in db.read(volumes.stalled) if row.volume.id not in self._reported):
            text = f"volume {volume.id} was left {volume.status}"
            yield finding("interrupted", "warning", text, [RECONCILE], volume_id=volume.id)

    def _elsewhere(self, row: VolumeRow, strays: Sequence[Stray]) -> Iterator[Finding]:
        """A volume on record, of which a pool holds a copy that is not on record."""
        volume, on_record = row.volume, self._db.read(claims.copies_of, row.volume.id)
        if row.between_attempts or any(claim.is_busy for claim in on_record):
            return
        there = [claim for claim in on_record if claim.id not in self._inventory.absent]
        if there or len(strays) > 1:
            # Another ledger may have given the same id to a volume of its own.
            strays = [stray for stray in strays if stray.ledger_id == self._ledger_id]
        # One may have gone onto the books since it was listed.
        strays = [each for each in strays if each.place not in {(c.pool, c.backend_name) for c in on_record}]
        if not strays:
            return
        self._reported |= {
            volume.id,
            *(stray.place for stray in strays),
            *((c.pool, c.backend_name) for c in on_record),
        }
        pool, name = strays[0].place
        if not there and len(strays) == 1:
            verb = "is" if strays[0].tag_match is TagMatch.ORIGINAL else "may be"
            text = f"{named(volume)} {verb} now on {pool}, as {name}{self._unchecked()}"
            remedy = remedies.adopt("To record that, with its id, name and all else", pool, name)
            yield finding("moved", "error", text, [remedy], pool, volume.id, name)
            return
        whole = [(claim.pool, claim.backend_name) for claim in there if claim.id not in self._inventory.unfinished]
        places = [*whole, *(stray.place for stray in strays)]
        text = f"{named(volume)} has several copies, and nothing shows which is current: {places_text(places)}"
        text += self._unchecked()
        choices = self.choices(volume, places, on_record)
        if there and len(strays) == 1:
            choices.append(remedies.adopt(f"To have {name} as a volume of its own", pool, name))
        yield finding("two_copies", "error", text, choices, pool, volume.id, name)

    def _of_pool(self, listed: PoolInventory) -> Iterator[Finding]:
        for claim in listed.absent:
            if claim.state is ClaimState.ACTIVE and self.is_unreported(claim) and (volume := self.volume_on(claim)):
                yield self._missing(claim, volume)
        for claim, found in listed.resized:
            if self.is_unreported(claim) and (volume := self.volume_on(claim)):
                yield _wrong_size(claim, found, volume, listed.pool)
        for claim, found in listed.mistagged:
            if self.is_unreported(claim) and claim.state not in MOVING:
                self._reported.add((claim.pool, claim.backend_name))
                yield self._wrong_tags(claim, found)
        for claim in listed.wrong_trash_mark:
            if self.is_unreported(claim) and (volume := self.volume_on(claim)):
                self._reported.add((claim.pool, claim.backend_name))
                yield _wrong_trash_mark(claim, volume)
        for claim in listed.marked_for_revert:
            if self.is_unreported(claim) and (volume := self.volume_on(claim)):
                yield _marked_for_revert(claim, volume)
        for claim, found in listed.wrong_tenant:
            if self.is_unreported(claim) and (volume := self.volume_on(claim)):
                yield from self._wrong_tenant(claim, found, volume)
        for claim in listed.late:
            text = f"a create that was given up left {claim.backend_name}"
            yield about(claim, "late_copy", "warning", text, [RECONCILE])
        # A snapshot can be adopted only after its volume.
        for stray in sorted(listed.strays, key=lambda each: bool(tags.snapshot_of(each.found.tags))):
            # Another ledger's volumes are other people's, unless ours has nothing here: then it was likely lost.
            ours = stray.ledger_id == self._ledger_id or (stray.ledger_id and not listed.has_claims)
            if ours and not stray.forgotten and stray.place not in self._reported:
                yield self._unknown(stray)

    def _unmarked_trash(self, claim: ClaimRow) -> Iterator[Finding]:
        if not self._inventory.pools[claim.pool].error and (volume := self.volume_on(claim)):
            text = f"{named(volume)} is due to be purged, but {claim.pool} keeps no tags to show that it may be"
            yield about(claim, "unconfirmed_purge", "warning", text, _purge_or_undelete(volume))

    def _missing(self, claim: ClaimRow, volume: Volume) -> Finding:
        choices = [remedies.forget("If it was deleted, or can't be put back", volume)]
        for stray in self._inventory.strays.get(volume.id, []):
            if stray.tag_match is TagMatch.COPY and tags.is_tenants(stray.found.tags, volume.tenant):
                held = self._db.read(attachments.of_volume, volume.id)
                choices.append(
                    remedies.keep(f"If it is now {places_text([stray.place])}", volume, *stray.place, held=held)
                )
        text = f"{named(volume)} is not on {claim.pool}{self._unchecked()}"
        snapshots = self._db.read(volumes.snapshots_of, volume.id)
        if left := [row.volume.id for row in snapshots if row.claim_id and row.claim_id not in self._inventory.absent]:
            text += (
                f". Its snapshots may be all that is left, and would be forgotten with it: {', '.join(left[:10])}. "
                "First make a volume from one, with `capacity volume create --snapshot`"
            )
        return about(claim, "missing", "error", text, choices)

    def _unchecked(self) -> str:
        names = self._inventory.unchecked
        return f"; {', '.join(names[:5])} could not be checked for it" if names else ""

    def _unreachable(self, listed: PoolInventory) -> Finding:
        name, backend = listed.pool.state.name, listed.pool.state.backend
        choices = [Remedy("Once it answers again", (command("pool refresh", name),))]
        renames = {new: f"capacity pool rename {backend} {new}`" for new in self._faults}
        # A section that answers with this pool's storage is turned away with that advice.
        if renamed := [new for new, words in renames.items() if words in self._faults[new]]:
            choices = [Remedy(f"If its section is now {renamed[0]}", (command("pool rename", backend, renamed[0]),))]
        elif listed.down:
            choices.append(Remedy("If its storage is gone for good", (command("pool forget --force", name),)))
        return finding("unreachable", "warning", f"its volumes could not be checked: {listed.error}", choices, name)

    def _wrong_tags(self, claim: ClaimRow, found: BackendVolume) -> Finding:
        fault = "the tags of another ledger, volume or adoption" if found.tags else "lost its tags"
        place, volume = (claim.pool, claim.backend_name), self.volume_on(claim)
        if volume is None:
            text = f"{places_text([place])} was to be removed, but has {fault}, and is kept"
            return about(claim, "wrong_tags", "warning", text, [remedies.adopt("To put it on record", *place)])
        text = f"{places_text([place])}, which is on record as {named(volume)}, has {fault}"
        choices = [
            remedies.adopt("If it is that volume", *place),
            remedies.forget("If it is now someone else's", volume, claim.may_be_erased),
        ]
        return about(claim, "wrong_tags", "error" if found.tags else "warning", text, choices)

    def _wrong_tenant(self, claim: ClaimRow, found: BackendVolume, tagged: Volume) -> Iterator[Finding]:
        row = self._db.read(volumes.get, tagged.volume_id if isinstance(tagged, Snapshot) else tagged.id)
        # An accept may be under way, or have just ended.
        if row is None or row.volume.status is Status.AWAITING_TRANSFER or tags.is_tenants(found.tags, tagged.tenant):
            return
        volume, other, held = row.volume, tags.tenant(found.tags), self._db.read(attachments.of_volume, row.volume.id)
        text = f"{named(tagged)} is on record as tenant {tagged.tenant}'s, but is tagged as {other or 'another'}'s"
        if volume.trashed_at or volume.tenant != tagged.tenant:
            # Neither can be transferred.
            anew = (command("volume forget", tagged.id), command("volume adopt", claim.pool, claim.backend_name))
            choices = [Remedy("To go by its tags", anew)]
        else:
            tenants = {"If the record is right": volume.tenant, "If it was transferred after the backup": other}
            choices = [remedies.transfer(purpose, volume, to, held) for purpose, to in tenants.items() if to]
        yield about(claim, "wrong_tenant", "error", text, choices)

    def _unknown(self, stray: Stray) -> Finding:
        maker = "this ledger" if stray.ledger_id == self._ledger_id else "another ledger"
        text = f"{places_text([stray.place])} was made by {maker}, but is not on record"
        rivals = [each.place for each in self._inventory.claimants_of(stray.volume_id) if each is not stray]
        if not stray.may_be_the_volume:
            what = "an unfinished copy" if stray.tag_match is TagMatch.UNFINISHED else "a copy, link or new name"
            text = f"{places_text([stray.place])} is {what} of volume {stray.volume_id}, and is not on record"
        elif rivals:
            text += f"; {places_text(rivals)} has the same id, which goes to the one that is adopted first"
        purpose, (pool, name) = "To put it on record", stray.place
        if parent_id := tags.snapshot_of(stray.found.tags):
            text += f"; it is a snapshot of volume {parent_id}"
        elif tags.trashed_by(stray.found.tags):
            text, purpose = f"{text}; it was deleted, and is marked for the trash", "To have it back in use"
        return finding("unknown", "warning", text, [remedies.adopt(purpose, pool, name)], pool, None, name)


def _wrong_size(claim: ClaimRow, found: BackendVolume, volume: Volume, pool: PoolRecord) -> Finding:
    there, here = show_gb(found.size_bytes), show_gb(claim.size_bytes)
    text = f"{named(volume)} has {there} GB on {claim.pool}, and {here} in the ledger"
    choices = [remedies.adopt("To record the size that it has", claim.pool, claim.backend_name)]
    if found.size_bytes > claim.size_bytes:
        return about(claim, "wrong_size", "warning", text, choices)
    if not Among.VOLUMES.has(volume):
        return about(
            claim,
            "wrong_size",
            "error",
            text,
            [*choices[: bool(found.size_bytes)], remedies.forget("To give it up", volume)],
        )
    extend: tuple[str, ...] = (command(f"volume extend --size {round_up(claim.size_bytes, MIB) // MIB}M", volume.id),)
    if pool.disabled:
        extend = (command("pool enable", claim.pool), *extend, command("pool disable", claim.pool))
    growing = Remedy("To give it its size back, though not the data that was cut off", extend)
    # One that is cut down to nothing has no size that could be recorded.
    return about(claim, "wrong_size", "error", text, [growing, *choices] if found.size_bytes else [growing])


def _wrong_trash_mark(claim: ClaimRow, volume: Volume) -> Finding:
    if volume.trashed_at:
        text = f"{named(volume)} is in the trash, but lacks that delete's mark: it may have been undeleted, and is kept"
        return about(claim, "unconfirmed_purge", "warning", text, _purge_or_undelete(volume))
    text = f"{named(volume)} is on record as live, but is marked as deleted on {claim.pool}"
    choices = [remedies.adopt("To keep it", claim.pool, claim.backend_name)]
    choices.append(Remedy("To delete it", (command("volume delete --cascade", volume.id),)))
    return about(claim, "marked_as_deleted", "warning", text, choices)


def _marked_for_revert(claim: ClaimRow, volume: Volume) -> Finding:
    text = f"{named(volume)} has the mark of a revert that is not on record, and that may have been left half done"
    choice = remedies.adopt("To take it as it is, or before you revert it again", claim.pool, claim.backend_name)
    return about(claim, "marked_for_revert", "warning", text, [choice])


def _purge_or_undelete(volume: Volume) -> list[Remedy]:
    undelete = Remedy("If it is in use, or wanted", (command("volume undelete", volume.id),))
    return [undelete, remedies.delete("To delete it for good", volume)]
