"""The backend's options, and the routes that they allow."""

from __future__ import annotations

from typing import Literal, NamedTuple, Optional

from pydantic import Field

from hal.plugin import Options, Request


class MhloOptions(Options):
    """Left unset, the first route that compiles and verifies is taken."""

    runtime: Optional[Literal["xla", "iree"]] = Field(None, description="what compiles and runs the program")
    lowering: Optional[Literal["stablehlo", "linalg"]] = Field(None, description="torch-mlir's output dialect")
    winograd: bool = Field(True, description="false to compute every 3x3 convolution tap by tap")


class Route(NamedTuple):
    """A lowering and a runtime."""

    lowering: str
    runtime: str


# In the order in which they are tried.
ROUTES = {
    "stablehlo-xla": Route("stablehlo", "xla"),
    "stablehlo-iree": Route("stablehlo", "iree"),
    "linalg-iree": Route("linalg", "iree"),
}


def routes_for(options: MhloOptions, device: str) -> list[str]:
    """The names of the routes that fit the options and the device."""
    return [
        name
        for name, route in ROUTES.items()
        if options.runtime in (None, route.runtime)
        and options.lowering in (None, route.lowering)
        and (route.runtime == "xla" or device.startswith("cpu"))
    ]


def device_of(request: Request) -> str:
    """The name of the request's device."""
    return request.device.name if request.device else "cpu"


def route_of(request: Request) -> Route:
    """The request's route, or else the first."""
    return ROUTES[request.route or routes_for(request.options, device_of(request))[0]]
