"""The check of `octfl site check` that the server can be reached, by the route that NVFlare will take."""

import base64
import http.client
import os
import socket
import ssl
from contextlib import closing
from pathlib import Path
from urllib.parse import SplitResult, unquote, urlsplit
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

from octfl.flare.kit_checks import Results
from octfl.flare.kits import startup_config

_TIMEOUT_SECONDS = 10
_PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy")  # in gRPC's order; it ignores them in capitals
_PROXY_REMEDY = "If this network needs a proxy, ask the lead for kits with 'scheme: grpc', and set grpc_proxy."


def _grpc_proxy(host: str) -> SplitResult | None:
    """The proxy that gRPC takes to this host."""
    url = next((os.environ[name] for name in _PROXY_VARIABLES if name in os.environ), "")
    exempt = os.environ.get("no_grpc_proxy", os.environ.get("no_proxy", ""))  # noqa: SIM112
    if not url or proxy_bypass_environment(host, {"no": exempt}):
        return None
    return urlsplit(url)


def _handshake(host: str, port: int, context: ssl.SSLContext, proxy: SplitResult | None) -> None:
    first_hop = (proxy.hostname or "", proxy.port) if proxy else (host, port)
    with closing(http.client.HTTPSConnection(*first_hop, timeout=_TIMEOUT_SECONDS, context=context)) as connection:
        if proxy:
            headers = {}
            if proxy.username:
                credentials = unquote(f"{proxy.username}:{proxy.password or ''}")
                headers["Proxy-Authorization"] = f"Basic {base64.b64encode(credentials.encode()).decode()}"
            connection.set_tunnel(host, port, headers)
        connection.connect()


def _tls_context(kit: Path, *, grpc: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False  # as in NVFlare, which checks the server's name when it logs in
    context.load_verify_locations(kit / "startup/rootCA.pem")
    context.load_cert_chain(kit / "startup/client.crt", kit / "startup/client.key")
    if grpc:
        context.set_alpn_protocols(["h2"])
    return context


def check_server(kit: Path) -> Results:
    """Try a TLS handshake with the server. It does not log in, which would end a running site's own session."""
    service = startup_config(kit, "client")["servers"][0]["service"]
    address = service["target"]
    host, _, port = address.rpartition(":")
    grpc = "grpc" in service.get("scheme", "grpc")
    try:
        context = _tls_context(kit, grpc=grpc)
    except OSError:
        yield "FAIL", "The certificates or key in startup/ cannot be used to connect. Ask the lead for a new startup/."
        return
    hint = "" if grpc else f" {_PROXY_REMEDY}"
    route = ""
    try:
        proxy = _grpc_proxy(host) if grpc else None
        if proxy:
            if proxy.scheme != "http" or not proxy.hostname:
                raise ValueError
            route = f" through the proxy {proxy.hostname}"
        _handshake(host, int(port), context, proxy)
    except ssl.SSLCertVerificationError as error:
        problem = f"{address} answers, but not with a valid certificate of this project ({error.verify_message})."
        yield "FAIL", f"{problem} Tell the lead, and exempt this address from any proxy that inspects TLS."
    except socket.gaierror:
        name = "The proxy's name" if route else f"The name {host}"
        yield "warn", f"{name} does not resolve. Check this machine's DNS, or ask the lead for the address.{hint}"
    except (OSError, http.client.HTTPException) as error:
        problem = f"{address} does not answer{route} ({getattr(error, 'strerror', None) or error})."
        barrier = "proxy" if route else "firewall"
        yield "warn", f"{problem} Ask the lead whether the server is running, and allow it in the {barrier}.{hint}"
    except ValueError:
        yield "FAIL", "gRPC cannot use the proxy's address. Set grpc_proxy to http://HOST:PORT."
    else:
        yield "ok", f"{address} answers{route}, with a certificate of this project."
