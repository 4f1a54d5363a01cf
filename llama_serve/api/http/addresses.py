"""Where a request comes from: the client's address, and whether a proxy stands between."""

import ipaddress

import flask

_PROXY_HEADERS = (
    *("Forwarded", "Via", "X-Real-Ip"),
    *("X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto"),
)

Address = ipaddress.IPv4Address | ipaddress.IPv6Address


def client_address() -> str:
    """The peer's address, or if the peer is on loopback, the last one in X-Forwarded-For.

    A proxy appends the address that it saw. The entries before that one are the client's own word.
    """
    request = flask.request
    address = parse_address(request.remote_addr or "")
    if address and address.is_loopback and (hops := request.headers.get("X-Forwarded-For")):
        address = parse_address(hops.rpartition(",")[2].strip()) or address
    return str(address or "")


def is_proxied() -> bool:
    return any(name in flask.request.headers for name in _PROXY_HEADERS)


def parse_address(text: str) -> Address | None:
    """Drop an IPv6 zone, which may be any text, and unwrap an IPv4-mapped address."""
    try:
        address = ipaddress.ip_address(text.partition("%")[0])
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_public(text: str) -> bool:
    """Whether this is the address of one machine on the internet, and not in a local network."""
    address = parse_address(text)
    address = getattr(address, "sixtofour", None) or address
    if not address or getattr(address, "is_site_local", False):
        return False
    return address.is_global and not (address.is_multicast or address.is_reserved)
