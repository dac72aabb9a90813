"""A real MinIO, behind a proxy that plays a choosier service and can be made to fail."""

import http.client
import http.server
import os
import socket
import subprocess
import threading
import time
from urllib.parse import parse_qs, urlsplit

from support.cluster import until


class Trickle:
    """Takes `seconds` to read one large request for the object whose name has `text`."""

    PIECES = 100

    def __init__(self, text, seconds):
        self.text, self.seconds = text, seconds
        self.chosen, self.over = threading.Lock(), threading.Event()

    def takes(self, path, size):
        return self.text in path and size >= 8 << 20 and self.chosen.acquire(blocking=False)

    def read(self, stream, size):
        body = b""
        for piece in range(1, self.PIECES + 1):
            time.sleep(self.seconds / self.PIECES)
            body += stream.read(size * piece // self.PIECES - len(body))
        self.over.set()
        return body


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self, status, headers=(("Content-Length", "0"),), body=b""):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def refuse_region(self):
        """A 301 names the region in a header. A 400 may do so only for the bucket itself."""
        s3 = self.server.s3
        s3.refusals += 1
        body = f"<Error><Code>WrongRegion</Code><Region>{s3.region}</Region></Error>".encode()
        headers = {"Content-Length": str(len(body))}
        if s3.refusal == 301 or (self.command, self.path.strip("/")) == ("HEAD", "bucket"):
            headers["x-amz-bucket-region"] = s3.region
        self.answer(s3.refusal, headers.items(), b"" if self.command == "HEAD" else body)

    def forward(self):
        s3 = self.server.s3
        size = int(self.headers.get("Content-Length", 0))
        slow = s3.slow and s3.slow.takes(self.path, size)
        body = s3.slow.read(self.rfile, size) if slow else self.rfile.read(size)
        query = {k: v[0] for k, v in parse_qs(urlsplit(self.path).query).items()}
        if s3.region and f"/{s3.region}/s3/" not in self.headers["Authorization"]:
            return self.refuse_region()
        lacks = ("x-amz-trailer", "x-amz-checksum-", *(() if s3.copies else ("x-amz-copy",)))
        if any(h.lower().startswith(lacks) for h in self.headers):
            return self.answer(501)
        if "partNumber" in query:
            s3.uploads.setdefault(query["uploadId"], {})[int(query["partNumber"])] = len(body)
            if s3.parts != "pass":
                s3.parts_held.set()
                return self.answer(500) if s3.parts == "fail" else s3.closing.wait()
        elif "uploadId" in query:
            sizes = [size for _, size in sorted(s3.uploads.pop(query["uploadId"], {}).items())]
            s3.ended[self.command] += 1
            if self.command == "POST" and len(set(sizes[:-1])) > 1:
                return self.answer(400)
        minio = http.client.HTTPConnection("127.0.0.1", s3.minio_port)
        minio.request(
            self.command,
            self.path,
            body,
            {k: v for k, v in self.headers.items() if k.lower() != "expect"},
        )
        response = minio.getresponse()
        data = response.read()
        headers = {
            k.title(): v for k, v in response.getheaders() if k.lower() != "transfer-encoding"
        }
        minio.close()
        if response.status == 412 and not s3.conditional:
            return self.answer(200)
        s3.traffic.append((self.command, urlsplit(self.path).path, len(body) + len(data)))
        return self.answer(
            response.status, ({"Content-Length": str(len(data))} | headers).items(), data
        )

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward


class Proxy(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def server_bind(self):
        # Or the kernel would swallow a whole part at once, however slowly it is read.
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 128 << 10)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1400)
        super().server_bind()

    def handle_error(self, *_):
        """Clients are killed in mid-request."""


class S3:
    def __init__(self, folder):
        self.data = folder / "data"
        (self.data / "bucket").mkdir(parents=True)
        with socket.socket() as unused:
            unused.bind(("127.0.0.1", 0))
            self.minio_port = unused.getsockname()[1]
        settings = {
            "ROOT_USER": "tester",
            "ROOT_PASSWORD": "tester-secret",
            "UPDATE": "off",
            "BROWSER": "off",
        }
        flags = [
            "--address",
            f"127.0.0.1:{self.minio_port}",
            "--certs-dir",
            folder / "certs",
            "--quiet",
        ]
        self.minio = subprocess.Popen(
            ["minio", "server", *flags, self.data],
            env=os.environ | {f"MINIO_{name}": value for name, value in settings.items()},
            stdout=subprocess.DEVNULL,
        )
        # What becomes of a multipart upload's parts: "pass", "fail" or "hang".
        self.parts = "pass"
        self.slow = None
        self.copies = self.conditional = True
        # The method, the path and the bytes that went either way, for each request to MinIO.
        self.traffic = []
        # The bucket's region, and the status and count of the answers to requests for another.
        self.region, self.refusal, self.refusals = None, 301, 0
        self.parts_held, self.closing = threading.Event(), threading.Event()
        # The part sizes of the unfinished uploads, and how many were completed and aborted.
        self.uploads, self.ended = {}, {"POST": 0, "DELETE": 0}
        self.proxy = Proxy(("127.0.0.1", 0), Handler)
        self.proxy.s3 = self
        threading.Thread(target=self.proxy.serve_forever, daemon=True).start()
        self.env = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.proxy.server_port}",
            "AWS_ENDPOINT_URL_S3": "",
            "AWS_ACCESS_KEY_ID": settings["ROOT_USER"],
            "AWS_SECRET_ACCESS_KEY": settings["ROOT_PASSWORD"],
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        until(self.is_ready, "MinIO")

    def is_ready(self):
        try:
            connection = http.client.HTTPConnection("127.0.0.1", self.minio_port)
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200
        except OSError:
            return False

    def close(self):
        self.closing.set()
        self.proxy.shutdown()
        self.minio.kill()
        self.minio.wait()
