"""Run under a released version's code: leaves a site with all that users can store, and with work in flight."""

import contextlib
import json
import os
import sys
from unittest import mock

import capacity
from capacity import VolumeManager, errors
from capacity.drivers.file import FileDriver

KEY, FAILED_KEY = "11111111-1111-4111-8111-111111111111", "22222222-2222-4222-8222-222222222222"
SIZE_GB = 3 / 1024
REQUEST = {"name": "web", "metadata": {"k": "v"}, "tenant": "blue", "volume_type": "gold", "pools": ["a"]}
ODD_HOLDERS = ("vm-1 ", 'a "b", \N{GRINNING FACE}')


def content(name):
    return name.encode() * ((5 << 19) // len(name))


def main(path):
    # Where the release has it.
    from capacity import admin

    manager = VolumeManager.from_config(path)

    def filled(volume):
        with open(volume.location, "r+b") as file:
            file.write(content(volume.name))
        return volume

    def new(name):
        return filled(manager.create_volume(SIZE_GB, name, pools=["a"]))

    @contextlib.contextmanager
    def failing(call, error=KeyboardInterrupt):
        with mock.patch.object(FileDriver, call, side_effect=error), contextlib.suppress(error, errors.CreateFailed):
            yield

    def stop_after_a_chunk(_volume_id, _done, _total):
        raise KeyboardInterrupt

    manager.create_type("gold", {"resources:iops": "5"})
    manager.set_quota("blue", gb=1, volumes=5)
    manager.attach_volume(filled(manager.create_volume(SIZE_GB, volume_id=KEY, **REQUEST)), "vm-1")
    for holder in ODD_HOLDERS:
        manager.attach_volume("web", holder)
    filled(manager.create_volume(SIZE_GB, "apart", tenant="blue", different_pool_from="web"))
    with failing("create_volume", errors.BackendError):
        manager.create_volume(SIZE_GB, "failed", tenant="blue", volume_id=FAILED_KEY)
    manager.delete_volume(new("deleted"))
    extending, deleting, copying, retiring, erasing = map(
        new, ("extending", "deleting", "copying", "retiring", "erasing")
    )
    with failing("extend_volume"):
        manager.extend_volume(extending, 2 * SIZE_GB)
    with failing("delete_volume"):
        manager.delete_volume(deleting)
    with contextlib.suppress(KeyboardInterrupt):
        manager.move_volume(copying, "b", progress=stop_after_a_chunk)
    with failing("delete_volume", errors.BackendError):
        manager.move_volume(retiring, "b")
    with failing("delete_volume"):
        manager.move_volume(erasing, "b")
    with failing("create_volume"):
        manager.create_volume(SIZE_GB, "creating", pools=["a"])
    (held,) = manager.claim(SIZE_GB, pools=["a"])
    token = admin.Tokens(manager.config).create("blue").token
    work = sorted(each.state for each in manager.list_work())
    manager.close()
    json.dump({"code": os.path.dirname(capacity.__file__), "claim": held.id, "token": token, "work": work}, sys.stdout)


if __name__ == "__main__":
    main(sys.argv[1])
