import ssl
import threading
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address

import pytest
import requests
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from benchmarks.support.orthanc import running_orthanc
from octfl.data.pacs import access, dicomweb


@pytest.fixture(autouse=True)
def no_pauses_or_credentials(monkeypatch):
    monkeypatch.setattr(dicomweb, "PAUSES", (0, 0))
    for variable in (access.TOKEN_VARIABLE, access.USER_VARIABLE, access.PASSWORD_VARIABLE):
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running_orthanc(tmp_path_factory.mktemp("orthanc")) as running:
        yield running


@pytest.fixture
def orthanc(server):
    server.clear()
    return server


@dataclass
class Reply:
    """`length` is the Content-Length that is declared. Without one, closing the connection ends the body."""

    status: int
    body: bytes = b""
    headers: dict | None = None
    length: int | None = None


class Relay(BaseHTTPRequestHandler):
    def do_GET(self):
        proxy = self.server
        proxy.requests.append((self.path, self.headers.get("Authorization")))
        with requests.Session() as session:
            session.trust_env = False
            real = session.get(proxy.target + proxy.rewrite(self.path), headers={"Accept": self.headers["Accept"]})
        reply = Reply(real.status_code, real.content, {"Content-Type": real.headers.get("Content-Type", "")})
        reply = proxy.fault(self.path, reply)
        if reply is None:
            proxy.closing.wait()
            return
        self.send_response(reply.status)
        for name, value in (reply.headers or {}).items():
            self.send_header(name, value)
        if reply.length is not None:
            self.send_header("Content-Length", reply.length)
        self.end_headers()
        self.wfile.write(reply.body)
        if proxy.stalls_after(self.path):
            proxy.closing.wait()

    def log_message(self, *_):
        pass


class Proxy(ThreadingHTTPServer):
    """Stands before Orthanc, and passes only GET. `fault(path, reply)` gives the reply to send, or None for silence."""

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), Relay)
        self.target = target
        self.url = f"http://127.0.0.1:{self.server_port}/dicom-web"
        self.requests = []
        self.closing = threading.Event()
        self.rewrite = lambda path: path
        self.fault = lambda path, reply: reply
        self.stalls_after = lambda path: False

    @property
    def downloads(self):
        return [path for path, _ in self.requests if "/studies/" in path]

    def use_tls(self, folder):
        """Serve under a new self-signed certificate, and return its file."""
        key = ec.generate_private_key(ec.SECP256R1())
        name = x509.Name.from_rfc4514_string("CN=Hospital")
        now = datetime.now(UTC)
        certificate = (
            x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
            .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), critical=False)
            .sign(key, hashes.SHA256())
        )
        pem = serialization.Encoding.PEM
        (folder / "ca.pem").write_bytes(certificate.public_bytes(pem))
        private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        (folder / "key.pem").write_bytes(private)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(folder / "ca.pem", folder / "key.pem")
        self.socket = context.wrap_socket(self.socket, server_side=True)
        self.url = self.url.replace("http", "https")
        return folder / "ca.pem"


@pytest.fixture
def proxy(orthanc):
    with Proxy(orthanc.root) as relay:
        threading.Thread(target=relay.serve_forever, args=[0.01], daemon=True).start()
        yield relay
        relay.closing.set()
        relay.shutdown()
