"""A stand-in for the Hugging Face Hub on this machine, which takes uploads into a folder."""

import base64
import json
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread


@contextmanager
def stand_in_hub(folder):
    """Yields the variables that point `hf` at it."""

    class Hub(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            repository = "/".join(self.path.split("/")[3:5])
            answer = {}
            if self.path == "/api/repos/create":
                answer = {"url": "{0}/{organization}/{name}".format(address, **json.loads(body))}
            elif "/preupload/" in self.path:
                regular = {"uploadMode": "regular", "shouldIgnore": False}
                answer = {"files": [regular | {"path": file["path"]} for file in json.loads(body)["files"]]}
            elif "/commit/" in self.path:
                for file in (line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"):
                    (path := folder / repository / file["path"]).parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(base64.b64decode(file["content"]))
                answer = {"commitUrl": f"{address}/{repository}/commit/0", "commitOid": "0"}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        Thread(target=server.serve_forever, daemon=True).start()
        off = (f"HF_HUB_DISABLE_{name}" for name in ("XET", "TELEMETRY", "UPDATE_CHECK"))
        yield {"HF_ENDPOINT": address, "HF_TOKEN": "none", **dict.fromkeys(off, "1")}
        server.shutdown()
