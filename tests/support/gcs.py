"""A stand-in for the few calls of Google Cloud Storage's XML API that small files need."""

from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

PORT = 4443
_objects = {}


class _Handler(BaseHTTPRequestHandler):
    @property
    def _key(self):
        return unquote(urlsplit(self.path).path).removeprefix("/results").lstrip("/")

    def _reply(self, status, body=b"", **headers):
        self.send_response(status)
        fixed = {"Content-Length": len(body), "ETag": '"1"', "Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}
        for name, value in (fixed | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def do_PUT(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["x-goog-if-generation-match"] == "0" and self._key in _objects:
            return self._reply(412)
        _objects[self._key] = body
        return self._reply(200)

    def do_DELETE(self):
        del _objects[self._key]
        self._reply(204)

    def do_GET(self):
        if not self._key:
            return self._list(parse_qs(urlsplit(self.path).query).get("prefix", [""])[0])
        if (body := _objects.get(self._key)) is None:
            return self._reply(404)
        if not self.headers["Range"]:
            return self._reply(200, body)
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        return self._reply(206, body[first : last + 1], **{"Content-Range": f"bytes {first}-{last}/{len(body)}"})

    def _list(self, prefix):
        below = {key.removeprefix(prefix).partition("/")[:2] for key in _objects if key.startswith(prefix)}
        facts = "<Size>1</Size><LastModified>2024-01-01T00:00:00Z</LastModified>"
        entries = [f"<Contents><Key>{prefix}{name}</Key>{facts}</Contents>" for name, slash in below if not slash]
        entries += [f"<CommonPrefixes><Prefix>{prefix}{name}/</Prefix></CommonPrefixes>" for name, s in below if s]
        self._reply(200, f"<ListBucketResult>{''.join(entries)}</ListBucketResult>".encode())

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    with ThreadingHTTPServer(("127.0.0.1", PORT), _Handler) as server:
        print("ready", flush=True)
        server.serve_forever()
