"""One run of `config check` names every problem, and none that only follows from another."""

import re

import pytest

from capacity import config, plugins
from capacity.config.problems import MAX_PROBLEMS
from capacity.manager import admin
from tests.config.conftest import one_backend

CINDER_CONF = """\
[DEFAULT]
rootwrap_config = /etc/cinder/rootwrap.conf
api_paste_config = /etc/cinder/api-paste.ini
auth_strategy = keystone
my_ip = 192.0.2.11
glance_api_servers = http://192.0.2.11:9292
volume_group = cinder-volumes
osapi_volume_listen_port = 8776
enabled_backends = lvm, files
scheduler_default_filters = CapacityFilter, InstanceLocalityFilter, JsonFilter
[keystone_authtoken]
password = sesame-42
[oslo_concurrency]
lock_path = /var/lib/cinder/tmp
[database]
max_retries = -1
[lvm]
volume_driver = cinder.volume.drivers.lvm.LVMVolumeDriver
volume_group = cinder-volumes
cinder_python = no/such/python
lvm_max_over_subscription_ratio = 2
[files]
volume_driver = file
path = missing
target_protocol = iscsi
"""


@pytest.fixture
def problems(path):
    def problems(text):
        path.write_text(text)
        read, found = config.inspect(path)
        return [each.replace(f"{path}, ", "") for each in found + (admin.check_config(read) if read else [])]

    return problems


def by_line(problems):
    return {int(line[1]): each for each in problems if (line := re.search(r"line (\d+): ", each))}


def test_a_pasted_cinder_conf_is_explained_in_one_run(problems):
    found = problems(CINDER_CONF)
    lines = by_line(found)
    assert sorted(lines) == [2, 3, 4, 5, 6, 7, 8, 10, 11, 13, 16, 21, 25]
    assert lines[4].endswith("it belongs in [api]") and lines[11].endswith("auth_strategy = keystone in [api]")
    for line in (2, 3, 5, 6, 13, 16, 25):
        assert lines[line].endswith("is Cinder's, and can go")
    assert lines[7].endswith("it belongs in an lvm backend's section")
    for line, ours in {8: "[api] port", 21: "max_over_subscription_ratio"}.items():
        assert lines[line].endswith(f"is Cinder's; here it is {ours}")
    text = "\n".join(found)
    assert all(word in text for word in ("InstanceLocalityFilter", "JsonFilter", "missing: No such file"))
    assert "no/such/python can't run Cinder (No such file or directory); set cinder_python" in text
    assert "did you mean" not in text
    assert "sesame" not in text


def test_mistakes_of_syntax_and_of_meaning_come_together(problems):
    text = (
        "[DEFAULT] # mine\nenabled_backends = a, b\nclaim_lease = soon\njust words\n= 3\n"
        "[a]\nvolume_driver = file\npth = .\n"
        "[b]\nvolume_driver = file\npath = .\nreserved_percentage = 200\n"
        "[a]\nmax_volumes = many\n[policy:x]\nbase = nothing\n"
    )
    found = problems(text)
    assert (sorted(by_line(found)), len(found)) == ([1, 3, 4, 5, 8, 12, 13, 14, 16], 9)


def test_a_mistake_that_every_backend_inherits_is_named_once(problems):
    text = "[DEFAULT]\nenabled_backends = a, b\n[backend_defaults]\nvolume_driver = file\npath = .\nmax_volumes = x\n"
    assert len(problems(text + "[a]\n[b]\n")) == 1


def test_an_option_above_the_first_section_hides_nothing(problems):
    found = problems("enabled_backends = a\n[DEFAULT]\nclaim_lease = x\n[a]\nvolume_driver = file\npath = .\n")
    assert (sorted(by_line(found)), len(found)) == ([1, 3], 2)


def test_one_mistake_in_a_backends_section_hides_no_other(problems):
    text = "[DEFAULT]\nenabled_backends = a, b, c\n[a]\nreserved_percentage = 500\n"
    text += "[b]\nvolume_driver = file\npath = missing\nmax_volumes = x\ngoodness_function = 1 +\n"
    text += "[c]\nvolume_driver = cinder.volume.drivers.rbd.RBDDriver\nmax_over_subscription_ratio = auto\n"
    found = problems(text + "cinder_python = no/such/python\n")
    assert (sorted(by_line(found)), len(found)) == ([3, 4, 8, 9, 12], 7)


@pytest.mark.parametrize(
    "start", ["password =", "password = a\n", "password = a\n# b", "password = a\nb=c", "auth_token = a"]
)
def test_the_rest_of_a_password_that_an_editor_wrapped_is_never_shown(problems, start):
    found = problems(one_backend(f"{start}\nSeKrEt9xQ=="))
    assert found
    assert "sekret" not in " ".join(found).lower()


def test_a_file_of_junk_is_not_read_to_its_end(problems):
    found = problems(one_backend(rest="junk\n" * 100_000))
    assert (len(found), found[-1]) == (MAX_PROBLEMS + 1, f"the rest was not read, after {MAX_PROBLEMS} problems")


@pytest.mark.parametrize(
    ("typed", "known", "close"),
    [
        ("reserved_percent", "reserved_percentage", True),
        ("max_oversubscription_ratio", "max_over_subscription_ratio", True),
        ("fiel", "file", True),
        ("target_helper", "root_helper", False),
        ("keystone_authtoken", "collector:authtoken", False),
        ("volume_name_template", "volume_backend_name", False),
        ("rbd_timeout", "report_timeout", False),
    ],
)
def test_a_name_is_suggested_only_when_it_is_close(typed, known, close):
    assert plugins.meant(typed, [known]) == (known if close else None)
