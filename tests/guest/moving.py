from tests.support.lvm import write_with_holes
from tests.support.site import claimed


def jobs(site, **more_backends):
    """A function that moves a volume with holes to a pool and gives its location, and that volume's bytes."""
    manager = site.start(
        files=site.files("files", thin_provisioning=True),
        thick={"volume_driver": "lvm", "volume_group": "vg"},
        thin={"volume_driver": "lvm", "volume_group": "vg", "lvm_thin_pool": "pool"},
        **more_backends,
    )
    volume = manager.create_volume(24 / 1024, pools=["files"])

    def move(pool):
        location = manager.move_volume(volume.id, pool).location
        assert {name: size_gb for name, size_gb in claimed(manager).items() if size_gb} == {pool: 24 / 1024}
        return location

    return move, write_with_holes(volume.location, 24)
