"""`VolumeManager`'s calls that give a volume to another tenant."""

from capacity.ledger import transfers
from capacity.manager.finder import Finder
from capacity.model import Transfer, Volume, checks


class Transfers(Finder):
    def transfer_volume(self, volume: Volume | str, to_tenant: str, *, tenant: str | None = None) -> Volume:
        """Make it that tenant's, with its snapshots, if the quota has room. It must be available."""
        new_tenant = checks.tenant(to_tenant)
        return self._parts.transfers.give(self._find_unblocked(volume, tenant).volume, new_tenant)

    def create_transfer(self, volume: Volume | str, name: str | None = None, *, tenant: str | None = None) -> Transfer:
        """Offer it to whichever tenant is told the id and `auth_key`. Until then, it takes no other operation."""
        name = checks.optional("a name", name)
        return self._parts.transfers.offer(self._find_unblocked(volume, tenant).volume, name)

    def accept_transfer(self, transfer: Transfer | str, auth_key: str, tenant: str) -> Volume:
        asked = checks.reference("a transfer", transfer), checks.text("a key", auth_key), checks.tenant(tenant)
        return self._parts.transfers.accept(*asked)

    def get_transfer(self, transfer: Transfer | str, *, tenant: str | None = None) -> Transfer:
        return self._parts.db.read(transfers.get, checks.reference("a transfer", transfer), checks.scope(tenant))

    def list_transfers(self, *, tenant: str | None = None) -> list[Transfer]:
        """Oldest first."""
        return self._parts.db.read(transfers.everything, checks.scope(tenant))

    def delete_transfer(self, transfer: Transfer | str, *, tenant: str | None = None) -> None:
        """Withdraw the offer."""
        found = self.get_transfer(transfer, tenant=tenant)
        if not self._parts.db.write(transfers.withdraw, found):
            raise transfers.not_found(found.id)
