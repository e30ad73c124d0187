"""A stand-in for Google Cloud Storage on loopback: the part of its JSON API that gcsfs and TensorStore use."""

import contextlib
import itertools
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote, urlsplit

BUCKET, PRIVATE_BUCKET = "stand-in", "private"


class Bucket(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.objects, self.uploads = {}, {}  # by name: (content, generation), and the content so far
        self.reads, self.strays = [], []  # names, and requests that are no part of the API
        self.lock, self._generations = threading.RLock(), itertools.count(1)

    def put(self, name, content):
        with self.lock:
            self.objects[name] = content, next(self._generations)

    def names(self, prefix=""):
        with self.lock:
            return sorted(name for name in self.objects if name.startswith(prefix))

    def environment(self, home):
        """Every client comes here, with no real credentials, and none looks for a metadata server."""
        return {
            "STORAGE_EMULATOR_HOST": f"http://{self.address}",
            "TENSORSTORE_GCS_HTTP_URL": f"http://{self.address}",
            "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # that is gRPC
            "FSSPEC_GCS_TOKEN": "anon",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "GOOGLE_APPLICATION_CREDENTIALS": str(home / "no-credentials.json"),
            "CLOUDSDK_CONFIG": str(home),
            "NO_GCE_CHECK": "true",
        } | dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), self.address)

    def handle_error(self, request, client_address):
        """Tests kill clients in the middle of a request."""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_request(self):
        url, length = urlsplit(self.path), int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        if len(body) < length:
            return
        with self.server.lock:
            status, content, headers = self.answer(url.path, dict(parse_qsl(url.query)), body)
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = handle_request

    def answer(self, path, query, body):
        route = re.fullmatch(r"(/upload|/download)?/storage/v1/b/([^/]+)(/o)?/?(.*)", path)
        if not route:
            self.server.strays.append(path)
            return failure(404, "No such API")
        if route[2] != BUCKET:
            return failure(403, "Access denied") if route[2] == PRIVATE_BUCKET else failure(404, "No such bucket")
        if not route[3]:
            return 200, {"kind": "storage#bucket", "name": BUCKET}, {}
        name = unquote(route[4]) or query.get("name", "")
        content, generation = self.server.objects.get(name, (None, 0))
        if route[1] == "/upload":
            wanted = int(query.get("ifGenerationMatch", generation))
            return self.upload(name, query, body) if wanted == generation else failure(412, "Precondition failed")
        if not name:
            return 200, self.listing(query), {}
        if content is None:
            return failure(404, "No such object")
        if int(query.get("ifGenerationMatch", generation)) != generation:
            return failure(412, "Precondition failed")
        if int(query.get("ifGenerationNotMatch", -1)) == generation:
            return 304, b"", {}
        if self.command == "DELETE":
            del self.server.objects[name]
            return 204, b"", {}
        return self.download(name) if query.get("alt") == "media" else (200, self.facts(name), {})

    def facts(self, name):
        content, generation = self.server.objects[name]
        times = dict.fromkeys(("timeCreated", "updated"), "2020-01-01T00:00:00.000Z")
        return {"bucket": BUCKET, "name": name, "size": str(len(content)), "generation": str(generation)} | times

    def listing(self, query):
        prefix, items, folders = query.get("prefix", ""), [], set()
        for name in self.server.names(prefix):
            if query.get("startOffset", "") <= name < query.get("endOffset", "\U0010ffff"):
                head, slash, _ = name.removeprefix(prefix).partition("/")
                if slash and query.get("delimiter"):
                    folders.add(f"{prefix}{head}/")
                else:
                    items.append(self.facts(name))
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)}

    def download(self, name):
        self.server.reads.append(name)
        content, generation = self.server.objects[name]
        headers = {"x-goog-generation": generation, "x-goog-metageneration": 1}
        if not (wanted := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))):
            return 200, content, headers
        first = int(wanted[1]) if wanted[1] else max(0, len(content) - int(wanted[2]))
        part = content[first : int(wanted[2]) + 1 if wanted[1] and wanted[2] else None]
        if not part:
            return failure(416, "Request range not satisfiable")
        return 206, part, headers | {"Content-Range": f"bytes {first}-{first + len(part) - 1}/{len(content)}"}

    def upload(self, name, query, body):
        if query.get("uploadType") == "resumable":
            self.server.uploads[session := str(len(self.server.uploads))] = b""
            path = f"/upload/storage/v1/b/{BUCKET}/o?name={quote(name, safe='')}&upload_id={session}"
            return 200, b"", {"Location": f"http://{self.server.address}{path}"}
        if session := query.get("upload_id"):
            body = self.server.uploads[session] = self.server.uploads[session] + body
            if self.headers["Content-Range"].endswith("/*"):
                return 308, b"", {"Range": f"bytes=0-{len(body) - 1}"}
        elif query.get("uploadType") == "multipart":
            parts = re.fullmatch(rb"\s*(--\S+)\s.*?\r?\n\r?\n(.*?)\r?\n\1\s.*?\r?\n\r?\n(.*)\n\1--\s*", body, re.S)
            name, body = json.loads(parts[2])["name"], parts[3]
        self.server.put(name, body)
        return 200, self.facts(name), {}

    def log_message(self, *arguments):
        pass


def failure(status, message):
    return status, {"error": {"code": status, "message": message}}, {}


@contextlib.contextmanager
def serving():
    with Bucket() as bucket:
        threading.Thread(target=bucket.serve_forever, daemon=True).start()
        try:
            yield bucket
        finally:
            bucket.shutdown()
    assert not bucket.strays
