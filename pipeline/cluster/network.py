"""Chooses the network interface over which a worker's Gloo connections go."""

import os

import psutil

GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"


def bind_gloo_to(address: str) -> None:
    """Makes Gloo use the interface that has this address, unless the user has named one.

    Gloo would bind to what the host name resolves to. On Debian that is 127.0.1.1, which no other
    host can reach. An address that no interface has, as behind NAT, leaves the choice to Gloo.
    """
    if os.environ.get(GLOO_INTERFACE):
        return
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == address for each in addresses):
            os.environ[GLOO_INTERFACE] = interface
            return
