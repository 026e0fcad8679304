"""What is answered without a token: the API's versions, and whether the service is well."""

from falcon import Response

from capacity.api.wire import Request, Resource

VERSION = "3.0"


class Versions:
    def __init__(self, dashboard: str) -> None:
        self._dashboard = dashboard

    def on_get(self, req: Request, resp: Response) -> None:
        # Java's plain client asks for HTML by default, and means JSON.
        if req.path == "/" and req.accept.startswith("text/html") and not (req.user_agent or "").startswith("Java"):
            resp.status, resp.location = 302, self._dashboard
            return
        links = [{"rel": "self", "href": f"{req.root}/v3/"}]
        version = {"id": "v3.0", "status": "CURRENT", "min_version": VERSION, "version": VERSION, "links": links}
        resp.status, resp.media = 300 if req.path == "/" else 200, {"versions": [version]}


class Health(Resource):
    """Well means that the ledger answers. A pool that is down is no reason to take a service out of use."""

    def on_get(self, req: Request, resp: Response) -> None:
        self.manager.ping()
        resp.media = {"status": "ok"}

    on_head = on_get
