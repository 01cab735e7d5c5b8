"""A callback for trying Rookery: checks signatures, passes the challenge, and prints each delivery.

python3 examples/receiver.py whsec_SECRET [PORT]
"""

import base64
import hmac
import json
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = base64.b64decode(sys.argv[1].removeprefix("whsec_"))


class Callback(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["content-length"]))
        sent = self.headers.get("webhook-timestamp", "0")
        signed = f"{self.headers['webhook-id']}.{sent}.".encode() + body
        expected = b"v1," + base64.b64encode(hmac.digest(KEY, signed, "sha256"))
        signatures = self.headers.get("webhook-signature", "").encode().split()
        is_signed = any(hmac.compare_digest(expected, given) for given in signatures)
        if not is_signed or abs(time.time() - int(sent)) > 300:
            self.send_error(401)
            return
        message = json.loads(body)
        print(json.dumps(message), flush=True)
        self.send_response_only(200)
        self.end_headers()
        if message.get("type") == "verification":
            self.wfile.write(json.dumps({"challenge": message["challenge"]}).encode())


port = int(sys.argv[2]) if len(sys.argv) > 2 else 8751
ThreadingHTTPServer(("127.0.0.1", port), Callback).serve_forever()
