"""The manual's client, and a loopback stand-in for the row format of TF Serving's predict API."""

import base64
import contextlib
import http.server
import json
import os
import threading
from unittest import mock

import numpy as np

from keras_advrobust.serving.saved_model import serving
from tests.test_manual import ROOT, blocks_of

PATH = "/v1/models/mine:predict"


def respond(serve, request):
    instances = request["instances"]
    inputs = {
        name: np.array([base64.b64decode(row[name]["b64"]) for row in instances], object)
        for name in instances[0]
    }
    outputs = serve(request.get("signature_name", "serving_default"), inputs)
    # The server requires a row for each instance, and would encode these names' values in Base64.
    assert {len(values) for values in outputs.values()} == {len(instances)}
    assert not any(name.endswith("_bytes") for name in outputs)
    rows = zip(*(values.tolist() for values in outputs.values()), strict=True)
    return {"predictions": [dict(zip(outputs, row, strict=True)) for row in rows]}


@contextlib.contextmanager
def manuals_client(saved_model):
    """Yields the manual's `ask`, aimed at a stand-in that serves `saved_model`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == PATH
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            try:
                status, body = 200, respond(serve, request)
            except Exception as error:
                status, body = 400, {"error": str(error)}
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body, default=bytes.decode).encode())

    names = {}
    (block,) = (block for block in blocks_of(ROOT / "docs/serving.md") if "def ask" in block)
    exec(block, names)
    with (
        serving(saved_model) as serve,
        http.server.HTTPServer(("127.0.0.1", 0), Handler) as server,
        mock.patch.dict(os.environ, no_proxy="127.0.0.1"),
    ):
        threading.Thread(target=server.serve_forever).start()
        try:
            yield lambda paths: names["ask"](f"http://127.0.0.1:{server.server_port}{PATH}", paths)
        finally:
            server.shutdown()
