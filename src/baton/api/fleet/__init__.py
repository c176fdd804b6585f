"""The routes that make servers into a fleet: for other routers, for operators, and to foreign upstreams."""

from baton.api.endpoint import Endpoint
from baton.api.fleet.control import control_endpoints
from baton.api.fleet.engine import engine_endpoints
from baton.api.fleet.microserving import microserving_endpoints
from baton.api.fleet.updates import update_endpoints
from baton.frontend import Frontends


def fleet_endpoints(frontends: Frontends, has_proxy: bool = False) -> list[Endpoint]:
    """`has_proxy` says that the app's other routes went through `with_upstreams`."""
    router = frontends.router
    return [
        *engine_endpoints(router),
        *microserving_endpoints(frontends),
        *control_endpoints(router, has_proxy),
        *update_endpoints(router),
    ]
