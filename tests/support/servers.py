"""Loopback servers: a package index, and a proxy that injects faults."""

import base64
import hashlib
import http.client
import io
import random
import ssl
import tarfile
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import trustme

from support.projects import create_wheel


class PrivateCa:
    """Writes `ca/company.pem` and `client.pem` in `directory`."""

    def __init__(self, directory):
        self._authority = trustme.CA()
        self.path, self.client_path = directory / "ca/company.pem", directory / "client.pem"
        self.path.parent.mkdir()
        self._authority.cert_pem.write_to_path(self.path)
        certificate = self._authority.issue_cert("client.example")
        certificate.private_key_and_cert_chain_pem.write_to_path(self.client_path)

    def create_server_context(self, requires_client_certificate=False):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._authority.issue_cert("127.0.0.1").configure_cert(context)
        if requires_client_certificate:
            self._authority.configure_trust(context)
            context.verify_mode = ssl.CERT_REQUIRED
        return context


class HttpServer:
    """Calls `handler(request)` for every request, and records each one's method, path and headers."""

    def __init__(self, handler=None, tls_context=None, bytes_per_second=None):
        self.requests, self.active_requests = [], set()
        outer = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def dispatch_request(self):
                self.body = self.read_body(int(self.headers.get("Content-Length", 0)))
                outer.requests.append((self.command, self.path, dict(self.headers)))
                outer.active_requests.add(self)
                try:
                    (handler or outer.handle_request)(self)
                finally:
                    outer.active_requests.remove(self)

            def read_body(self, size):
                if not bytes_per_second:
                    return self.rfile.read(size)
                chunks = []
                for offset in range(0, size, 2**16):
                    chunks.append(self.rfile.read(min(2**16, size - offset)))
                    time.sleep(len(chunks[-1]) / bytes_per_second)
                return b"".join(chunks)

            def reply(self, status, body=b"", **headers):
                self.send_response(status)
                for name, value in {"Content_Length": len(body), **headers}.items():
                    self.send_header(name.replace("_", "-"), value)
                self.end_headers()
                self.wfile.write(b"" if self.command == "HEAD" else body)

            do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = dispatch_request

            def log_message(self, *_):
                pass

        class QuietServer(ThreadingHTTPServer):
            request_queue_size = 128

            def handle_error(self, *_):
                pass

        self._server = QuietServer(("127.0.0.1", 0), Handler)
        self.host = f"127.0.0.1:{self._server.server_port}"
        self.url = f"{'https' if tls_context else 'http'}://{self.host}"
        if tls_context:
            self._server.socket = tls_context.wrap_socket(
                self._server.socket, server_side=True, do_handshake_on_connect=False
            )
        self.env = {}
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


class IndexServer(HttpServer):
    """Serves `directory` under /files/, and as a simple index under /simple/."""

    def __init__(self, directory, login=None, tls_context=None):
        self.directory, self.login = directory, login
        self.before_file = lambda request: None
        """A fault hook, which returns true if it has sent the response."""
        directory.mkdir(parents=True, exist_ok=True)
        super().__init__(tls_context=tls_context)
        self.simple_url = f"{self.url}/simple"
        self.prefix = ""
        """The prefix of every path, as for an index with a token in its URL."""

    def add_wheel(self, *arguments, **options):
        return create_wheel(self.directory, *arguments, **options)

    def add_sdist(self, name, files, version="1.0"):
        """Add an sdist with `files`, and return its path."""
        info = f"Metadata-Version: 2.2\nName: {name}\nVersion: {version}\n"
        with tarfile.open(path := self.directory / f"{name}-{version}.tar.gz", "w:gz") as archive:
            for entry, text in {"PKG-INFO": info, **files}.items():
                member = tarfile.TarInfo(f"{name}-{version}/{entry}")
                member.size = len(text.encode())
                archive.addfile(member, io.BytesIO(text.encode()))
        return path

    def get_uv_settings(self, **index_options):
        """Return a `tool.uv` table. This index has no upload times, which `exclude-newer` would need."""
        return {
            "index": [
                {"name": "test", "url": self.simple_url, "exclude-newer": False, **index_options}
            ]
        }

    def handle_request(self, request):
        expected = f"Basic {base64.b64encode((self.login or '').encode()).decode()}"
        kind, _, name = (
            unquote(urlsplit(request.path).path).removeprefix(self.prefix).strip("/").partition("/")
        )
        if self.login and request.headers.get("Authorization") != expected:
            request.reply(401, WWW_Authenticate='Basic realm="test"')
        elif kind == "simple" and (
            files := sorted(self.directory.glob(f"{name.replace('-', '_')}-*"))
        ):
            links = (
                f'<a href="{self.prefix}/files/{f.name}#sha256={hashlib.sha256(f.read_bytes()).hexdigest()}">{f.name}</a>'
                for f in files
            )
            request.reply(200, "".join(links).encode(), Content_Type="text/html")
        elif kind != "files" or not (self.directory / name).is_file():
            request.reply(404)
        elif not self.before_file(request):
            request.reply(200, (self.directory / name).read_bytes())


class FaultProxy(HttpServer):
    """Forwards requests to a cluster. `fault(request)` names the fault to inject, if any."""

    def __init__(self, ray, fault=lambda request: None):
        self._ray, self._fault = ray, fault
        super().__init__()
        self.env = ray.env

    def handle_request(self, request):
        fault = self._fault(request)
        if fault == "delay":
            time.sleep(0.3)
        if isinstance(fault, int):
            request.reply(fault, b"<html>no</html>")
            return
        request.close_connection = True
        if fault == "drop":
            return
        upstream = http.client.HTTPConnection("127.0.0.1", self._ray.port)
        path = urlsplit(request.path)._replace(scheme="", netloc="").geturl()
        upstream.request(request.command, path, request.body, dict(request.headers))
        response = upstream.getresponse()
        if fault != "lose the reply":
            request.send_response(response.status)
            request.send_header("Transfer-Encoding", "chunked")
            request.send_header("Connection", "close")
            request.end_headers()
            with suppress(OSError):
                self._relay_body(response, request.wfile, fault)
        upstream.close()

    def _relay_body(self, response, out, fault):
        while chunk := response.read1(65536):
            chunk = chunk[: len(chunk) // 2 + 1] if fault in ("cut", "shorten") else chunk
            out.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
            if fault == "cut":
                return
            if fault == "shorten":
                break
        out.write(b"0\r\n\r\n")


def create_random_faults(seed, probability=0.25):
    rng = random.Random(seed)
    faults = ["drop", "delay", "lose the reply", "cut", 500, 502, 503]
    return lambda request: rng.choice(faults) if rng.random() < probability else None
