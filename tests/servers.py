"""An S3 server and a web server on the loopback address, which count the bytes that they send."""

import logging
import os
import re
import sys
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock


@contextmanager
def _serving(server):
    server.sent, server.fault = 0, lambda path: None
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


@contextmanager
def s3_server():
    """With one bucket, named data. Meanwhile nothing else can be reached as S3, or asked for credentials."""
    import fsspec
    from werkzeug.serving import make_server

    def counting(request, start):
        body = b"".join(app(request, start))
        if request["REQUEST_METHOD"] == "GET" and server.fault(request["PATH_INFO"]) == "drop":
            yield body[: len(body) // 2]
            raise ConnectionResetError
        server.sent += len(body)
        yield body

    logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
    server = make_server("127.0.0.1", 0, counting, threaded=True)
    endpoint = f"http://127.0.0.1:{server.port}"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")} | {
        "AWS_ENDPOINT_URL": endpoint,
        "FSSPEC_S3_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "made-up",
        "AWS_SECRET_ACCESS_KEY": "made-up-too",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }
    with (
        mock.patch.dict(os.environ, environment, clear=True),
        mock.patch.dict(fsspec.config.conf, s3={"endpoint_url": endpoint}),
        _serving(server),
    ):
        from moto.moto_server.werkzeug_app import create_backend_app

        app = create_backend_app("s3")
        server.fs = fsspec.filesystem("s3")
        server.fs.mkdir("data")
        yield server


class _Files(SimpleHTTPRequestHandler):
    """`server.fault(path)` may give a status, "drop", "unframed", "whole", "unlisted" or "no head"."""

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def do_GET(self):
        path, fault = self.translate_path(self.path), self.server.fault(self.path)
        self.server.requests.append((self.command, self.path, self.headers.get("Authorization")))
        if isinstance(fault, int) or (fault == "no head" and self.command == "HEAD"):
            return self._reply(403 if fault == "no head" else fault)
        if os.path.isdir(path) and fault != "unlisted":
            return super().do_GET() if self.command == "GET" else super().do_HEAD()
        if not os.path.isfile(path):
            return self._reply(404)
        status = os.stat(path)
        start, stop, code, headers = 0, status.st_size, 200, {"ETag": f'"{status.st_mtime_ns}"'}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if wanted and fault not in ("whole", "unframed"):
            start, stop, code = int(wanted[1]), min(stop, int(wanted[2]) + 1), 206
            if start >= stop:
                return self._reply(416)
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{status.st_size}"
        cut = self.command == "GET" and fault in ("drop", "unframed")
        self._reply(code, None if cut and fault == "unframed" else stop - start, headers)
        self.close_connection |= cut
        if count := (stop - start) // (1 + cut) * (self.command == "GET"):
            self.server.sent += count
            with open(path, "rb") as file:
                self.connection.sendfile(file, start, count)

    do_HEAD = do_GET

    def do_PUT(self):
        with open(self.translate_path(self.path), "wb") as file:
            file.write(self.rfile.read(int(self.headers["Content-Length"])))
        self._reply(200)

    def _reply(self, status, length=0, headers=None):
        self.server.pause((length or 0) * (self.command == "GET"))
        self.send_response(status)
        for name, value in ({"Content-Length": length} | (headers or {})).items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()


class _WebServer(ThreadingHTTPServer):
    request_queue_size = 64

    def handle_error(self, *request):
        if not isinstance(sys.exception(), ConnectionError):  # a client may hang up
            super().handle_error(*request)


def web_server(folder):
    server = _WebServer(("127.0.0.1", 0), partial(_Files, directory=folder))
    server.url, server.requests, server.pause = f"http://127.0.0.1:{server.server_port}", [], int
    return _serving(server)
