import pytest

from tests.api.conftest import made

pytestmark = pytest.mark.servers

PATH = "/v3/os-volume-transfer"


def offer(client, volume_id):
    return client.post(PATH, {"transfer": {"volume_id": volume_id, "name": "gift"}}).json["transfer"]


def accept(client, transfer, **fields):
    return client.post(f"{PATH}/{transfer['id']}/accept", {"accept": {"auth_key": transfer["auth_key"], **fields}})


def test_the_key_is_shown_once_and_gives_the_volume_once(api):
    path = f"/v3/volumes/{(volume_id := made(api.alice.create(1))['id'])}"
    transfer = offer(api.alice, volume_id)
    assert api.alice.get(path).json["volume"]["status"] == "awaiting-transfer"
    assert (
        transfer["auth_key"]
        not in api.alice.get(f"{PATH}/detail").text + api.admin.get(f"{PATH}/{transfer['id']}").text
    )
    assert (
        api.bob.get(PATH).json == {"transfers": []}
        and len(api.admin.get(f"{PATH}?all_tenants=1").json["transfers"]) == 1
    )
    assert [accept(api.bob, transfer, auth_key=key).status for key in ("0" * 32, "", None)] == [400] * 3
    assert accept(api.bob, transfer).json["transfer"]["volume_id"] == volume_id
    assert (api.alice.get(path).status, api.bob.get(path).json["volume"]["status"]) == (404, "available")
    assert accept(api.alice, transfer).status == 404


def test_an_offer_ends_with_its_delete_or_a_reset(api):
    volume_id = made(api.alice.create(1))["id"]
    withdrawn = offer(api.alice, volume_id)
    assert api.alice.delete(f"{PATH}/{withdrawn['id']}").status == 202
    reset = offer(api.alice, volume_id)
    assert api.admin.act(volume_id, "os-reset_status", status="available").status == 202
    assert accept(api.bob, withdrawn).status == accept(api.bob, reset).status == 404
