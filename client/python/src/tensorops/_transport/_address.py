"""Whether an address is local or proxied. client/cpp/address.cc has the same rules."""

import ipaddress
import os


def is_local(address: str) -> bool:
    """Whether connections to `address` stay on this machine.

    No name is looked up, so the only name that counts is localhost.
    """
    if address.startswith(("unix:", "unix-abstract:")):
        return True
    host = address.removeprefix("dns:///").rpartition(":")[0]
    try:
        ip = ipaddress.IPv6Address(host[1:-1]) if host[:1] == "[" else ipaddress.IPv4Address(host)
    except ValueError:
        return host.lower() == "localhost"
    # A connection to the wildcard address of either family goes to loopback.
    return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback or ip.is_unspecified


def proxy_variable(address: str) -> str | None:
    """The environment variable that gives gRPC a proxy for `address`.

    gRPC still goes direct to a host that no_proxy lists.
    """
    if not is_local(address):
        # gRPC takes the first that is set, and an empty one means no proxy.
        for name in ("grpc_proxy", "https_proxy", "http_proxy"):
            if name in os.environ:
                return name if os.environ[name] else None
    return None
