"""Run by Keystone's own Python: sets up the site that OS_KEYSTONE_CONFIG_FILES names, and serves it on loopback."""

import os
import sys
import traceback
from wsgiref import simple_server

from keystone.cmd import manage

port, password = int(sys.argv[1]), sys.argv[2]
url = f"http://127.0.0.1:{port}/v3"
for words in (
    ["db_sync"],
    ["fernet_setup", f"--keystone-user={os.getuid()}", f"--keystone-group={os.getgid()}"],
    [
        "bootstrap",
        f"--bootstrap-password={password}",
        *(f"--bootstrap-{each}-url={url}" for each in ("public", "internal", "admin")),
    ],
):
    # Each needs the global configuration for itself, and a fork saves importing it all again.
    if not (child := os.fork()):
        try:
            sys.argv = ["keystone-manage", "--config-file", os.environ["OS_KEYSTONE_CONFIG_FILES"], *words]
            manage.main()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0, words

sys.argv = sys.argv[:1]
from keystone.wsgi.api import application  # noqa: E402


def with_no_networks(environ, start_response):
    """tempest asks Neutron for each of its projects' security groups, before it deletes the project."""
    if environ["PATH_INFO"] != "/v2.0/security-groups":
        return application(environ, start_response)
    start_response("200 OK", [("Content-Type", "application/json")])
    return [b'{"security_groups": []}']


server = simple_server.make_server("127.0.0.1", port, with_no_networks)
print("\nready", flush=True)
server.serve_forever()
