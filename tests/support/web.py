"""Small HTTP servers on loopback, which stand in for S3 and for the hub, and log their requests."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34
_MODIFIED = "Wed, 01 Jan 2025 00:00:00 GMT"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def respond(self):
        url, body = urlsplit(self.path), self.rfile.read(int(self.headers["Content-Length"] or 0))
        query = {name: values[0] for name, values in parse_qs(url.query, True).items()}
        self.server.requests.append((self.command, unquote(url.path), query))
        status, headers, data = self.server.answer(self, unquote(url.path), query, body)
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = respond


class _Server(ThreadingHTTPServer):
    """A context. `files` has the bytes that it serves, by their paths."""

    request_queue_size = 128

    def __init__(self, files=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files, self.requests = dict(files or {}), []
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def _tag(data):
    return f'"{hashlib.sha256(data).hexdigest()}"'


class MockS3(_Server):
    """One bucket, of any name. It takes only requests that are signed with `key`."""

    def __init__(self, files=None):
        super().__init__(files)
        self.key, self.uploads, self.refuses_parts = "test", {}, False

    def answer(self, request, path, query, body):
        if f"Credential={self.key}/" not in request.headers.get("Authorization", ""):
            return 403, {}, b"<?xml?><Error><Code>InvalidAccessKeyId</Code></Error>"
        name = path.lstrip("/").partition("/")[2]
        if "list-type" in query:
            return 200, {}, self._list(query.get("prefix", ""))
        if "uploads" in query or "uploadId" in query:
            return self._upload(request.command, name, query, body)
        if "delete" in query:
            keys = re.findall("<Key>(.*?)</Key>", body.decode())
            self.files = {key: data for key, data in self.files.items() if key not in keys}
            deleted = "".join(f"<Deleted><Key>{key}</Key></Deleted>" for key in keys)
            return 200, {}, f"<DeleteResult>{deleted}</DeleteResult>".encode()
        if request.command == "PUT":
            self.files[name] = body
            return 200, {"ETag": _tag(body)}, b""
        return self._get(name, request.headers["Range"])

    def _get(self, name, wanted):
        if (data := self.files.get(name)) is None:
            return 404, {}, b""
        headers = {"ETag": _tag(data), "Last-Modified": _MODIFIED}
        if wanted is None:
            return 200, headers, data
        first, last = map(int, re.findall(r"\d+", wanted))
        headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
        return 206, headers, data[first : last + 1]

    def _list(self, prefix):
        entries = set()
        for name, data in list(self.files.items()):
            step, is_folder, _ = name.removeprefix(prefix).partition("/")
            if name.startswith(prefix) and is_folder:
                entries.add(f"<CommonPrefixes><Prefix>{prefix}{step}/</Prefix></CommonPrefixes>")
            elif name.startswith(prefix):
                about = f"<Size>{len(data)}</Size><ETag>{_tag(data)}</ETag>"
                about += "<LastModified>2025-01-01T00:00:00Z</LastModified>"
                entries.add(f"<Contents><Key>{name}</Key>{about}</Contents>")
        return f"<ListBucketResult>{''.join(sorted(entries))}</ListBucketResult>".encode()

    def _upload(self, method, name, query, body):
        if "uploads" in query:
            self.uploads[name] = {}
            return 200, {}, b"<Result><UploadId>1</UploadId></Result>"
        if method == "PUT":
            if self.refuses_parts:
                return 400, {}, b"<?xml?><Error><Code>EntityTooLarge</Code></Error>"
            self.uploads.get(name, {})[int(query["partNumber"])] = body
            return 200, {"ETag": _tag(body)}, b""
        parts = self.uploads.pop(name)
        if method == "POST":
            self.files[name] = b"".join(part for _, part in sorted(parts.items()))
        return 200, {}, b"<Result><ETag>1</ETag></Result>"


class MockHub(_Server):
    """One repository, of any name. With `refusal`, a status and an error code, it refuses files."""

    refusal = None

    def answer(self, request, path, query, body):
        if "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": _tag(data)[1:41]}
                for name, data in self.files.items()
            ]
            return 200, {}, json.dumps(tree).encode()
        if path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in self.files]
            return 200, {}, json.dumps({"id": "o/m", "sha": COMMIT, "siblings": siblings}).encode()
        if self.refusal is not None:
            return self.refusal[0], {"X-Error-Code": self.refusal[1]}, b""
        data = self.files[path.partition(f"/resolve/{COMMIT}/")[2]]
        return 200, {"ETag": f'"{_tag(data)[1:41]}"', "X-Repo-Commit": COMMIT}, data
