"""Has a release store some of everything, in both stores, for tests/black_box/releases.rs to open.

    python3 tests/releases/make.py "$(.ci/build-commit 03edcab)" tests/releases/format-1

It needs PostgreSQL's programs. Beside each store it writes the keys and cursors that clients were given, and what the
release answered about its data.
"""

import base64
import gzip
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.client import HTTPConnection, HTTPResponse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlencode, urlsplit

Json = dict[str, Any]

NOTE = "note.added"
ADMIN_KEY = "the-admin-key-of-this-test"
SECRET_KEY = "A" * 43 + "="
REDIRECT = "https://client.example/back"
# A stored subscription keeps its URL, so the tests listen at the same addresses.
HOSTS = {"embedded": "127.87.50.1", "postgres": "127.87.50.2"}
CALLBACK_PORT, DATABASE_PORT = 18751, 18752
NOBODY = 65534


class Callback(BaseHTTPRequestHandler):
    """Passes every challenge. Takes every event but at /down, and those that say how to answer them."""

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        answer = json.dumps({"challenge": body.get("challenge")}).encode()
        is_down = self.path == "/down" and "challenge" not in body
        self.send_response(503 if is_down else body.get("data", {}).get("answer", 200))
        self.send_header("content-length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def log_message(self, format: str, *args: Any) -> None:
        pass


class Router:
    def __init__(self, binary: str, folder: Path, variables: dict[str, str]) -> None:
        keys = {"ROOKERY_ADMIN_KEY": ADMIN_KEY, "ROOKERY_SECRET_KEY": SECRET_KEY}
        environment = {"ROOKERY_SERVER__LISTEN": "127.0.0.1:0", **keys, **variables}
        self.process = subprocess.Popen([binary], cwd=folder, env=environment, stdout=subprocess.PIPE, text=True)
        assert self.process.stdout
        self.address = self.process.stdout.readline().strip().rpartition("/")[2]

    def send(self, method: str, path: str, body: str | None, headers: dict[str, str]) -> HTTPResponse:
        connection = HTTPConnection(self.address)
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        assert response.status < 400, response.read()
        return response

    def call(self, method: str, path: str, body: Any = None, key: str = ADMIN_KEY, **more: str) -> Json:
        headers = {"authorization": f"Bearer {key}", "content-type": "application/json"}
        headers |= {name.replace("_", "-"): value for name, value in more.items()}
        text = self.send(method, path, None if body is None else json.dumps(body), headers).read()
        return dict(json.loads(text or "{}"))

    def form(self, path: str, fields: list[tuple[str, str]], cookie: str = "") -> HTTPResponse:
        headers = {"content-type": "application/x-www-form-urlencoded", "cookie": cookie}
        return self.send("POST", path, urlencode(fields), headers)

    def mcp(self, key: str, method: str, params: Json, is_final: bool = False) -> Json:
        version = "2026-07-28"
        capabilities: Json = {"extensions": {"io.modelcontextprotocol/events": {}}} if is_final else {}
        meta = {
            "io.modelcontextprotocol/protocolVersion": version,
            "io.modelcontextprotocol/clientCapabilities": capabilities,
        }
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": {"name": NOTE, "_meta": meta, **params}}
        return dict(self.call("POST", "/mcp", request, key, mcp_protocol_version=version, mcp_method=method)["result"])

    def wait(self, holds: Callable[[Json], bool]) -> None:
        for _ in range(600):
            if holds(self.call("GET", "/debug/actors")):
                return
            time.sleep(0.1)
        raise TimeoutError(self.call("GET", "/debug/actors"))


def sign_in(router: Router, key: str) -> Json:
    """Gets an OAuth grant as a client and its user would."""
    client = router.call("POST", "/oauth/register", {"client_name": "Chatty", "redirect_uris": [REDIRECT]})["client_id"]
    verifier = "v" * 43
    challenge = base64.urlsafe_b64encode(hashlib.sha256(verifier.encode()).digest()).decode().rstrip("=")
    asked = [("client_id", client), ("redirect_uri", REDIRECT)]
    query = [*asked, ("response_type", "code"), ("code_challenge", challenge), ("code_challenge_method", "S256")]
    page = router.send("GET", f"/oauth/authorize?{urlencode(query)}", None, {})
    ticket = re.findall(r'name="ticket" value="(.*?)"', page.read().decode())[0]
    consent = [("ticket", ticket), ("key", key), ("scope", "notes:read"), ("scope", "webhooks:write")]
    back = router.form("/oauth/authorize", consent, page.headers["set-cookie"].partition(";")[0])
    code = parse_qs(urlsplit(back.headers["location"]).query)["code"][0]
    exchange = [*asked, ("grant_type", "authorization_code"), ("code", code), ("code_verifier", verifier)]
    return {"client_id": client, **json.load(router.form("/oauth/token", exchange))}


def fill(start: Callable[[], Router], origin: str) -> Json:
    """Stores data in two runs, of which the first ends by SIGTERM and the second by SIGKILL."""
    router = start()
    scopes = ["notes:read", "webhooks:write"]
    logins = {
        name: router.call("POST", "/api/logins", {"name": name, "scopes": scopes, **more})
        for name, more in [("agent", {}), ("pinned", {"only": {"topic": ["a"]}}), ("revoked", {})]
    }
    keys = {name: login["key"] for name, login in logins.items()}
    for kind in ["source", "operator"]:
        keys[kind] = router.call("POST", f"/api/{kind}-keys", {"name": kind, "workspace": "default"})["key"]
    tokens = sign_in(router, keys["agent"])

    def subscribe(key: str, path: str, topic: str, seed: int = 1) -> str:
        secret = "whsec_" + base64.b64encode(bytes([seed] * 32)).decode()
        params = {"arguments": {"topic": topic}, "delivery": {"url": origin + path, "secret": secret}}
        return str(router.mcp(key, "events/subscribe", params, is_final=path == "/final")["id"])

    def emit(events: dict[str, Json]) -> None:
        body = [{"name": NOTE, "eventId": name, "data": data} for name, data in events.items()]
        router.call("POST", "/ingest", body, keys["source"])

    def is_quiet(debug: Json) -> bool:
        registry, actors = debug["registry"], debug["data"]
        retries = [retry for actor in actors if not actor["paced"] for retry in actor["retries"]]
        is_idle = all(actor["in_flight"] == 0 and (actor["paced"] or actor["waiting"] == 0) for actor in actors)
        return registry["checkpointed"] == registry["head"] and is_idle and all(r["attempt"] == 2 for r in retries)

    subscriptions = {
        "/draft": subscribe(keys["agent"], "/draft", "a"),
        "/final": subscribe(keys["pinned"], "/final", "a"),
        "/grant": subscribe(tokens["access_token"], "/grant", "a"),
        "/suspended": subscribe(keys["revoked"], "/suspended", "a"),
        "/down": subscribe(keys["agent"], "/down", "b"),
    }
    subscribe(keys["agent"], "/draft", "a", seed=2)
    router.call("DELETE", f"/api/logins/{logins['revoked']['id']}")
    cursors = [router.mcp(keys["agent"], "events/poll", {})["cursor"]]
    emit({"delivered": {"topic": "a", "text": "é🦉"}, "declined": {"topic": "a", "answer": 410}})
    router.wait(is_quiet)
    router.process.terminate()
    router.process.wait()

    router = start()
    cursors.append(router.mcp(keys["agent"], "events/poll", {})["cursor"])
    emit({"retried": {"topic": "a", "answer": 500}, "cut": {"topic": "a", "text": "x" * 300_000}})
    emit({f"waiting-{number}": {"topic": "b"} for number in range(400)})
    router.wait(is_quiet)
    # One more checkpoint, which has the last of the attempts.
    emit({"last": {"topic": "none"}})
    router.wait(is_quiet)
    paths = [f"/api/{name}" for name in ["logins", "source-keys", "operator-keys", "subscriptions"]]
    paths += [f"/api/events/{name}" for name in ["delivered", "declined", "retried", "last"]]
    answers = {path: router.call("GET", path) for path in paths}
    retries = router.call("GET", f"/debug/actors/{subscriptions['/final']}")["retries"]
    router.process.kill()
    router.process.wait()
    given = {"keys": keys, "tokens": tokens, "cursors": cursors, "subscriptions": subscriptions}
    return {"origin": origin, **given, "retries": retries, "answers": answers}


@contextmanager
def postgres() -> Iterator[str]:
    programs = subprocess.check_output(["pg_config", "--bindir"], text=True).strip()
    # The server refuses to run as root.
    user = NOBODY if os.geteuid() == 0 else os.geteuid()
    with tempfile.TemporaryDirectory() as folder:
        shutil.chown(folder, user)

        def run(program: str, *arguments: str) -> None:
            command = [f"{programs}/{program}", "-D", "data", *arguments]
            subprocess.run(command, cwd=folder, user=user, check=True, stdout=subprocess.DEVNULL)

        run("initdb", "--auth=trust", "--username=rookery", "--encoding=UTF8", "--locale=C")
        run("pg_ctl", "start", "--log=log", f"--options=-p {DATABASE_PORT} -h 127.0.0.1 -k ''")
        try:
            yield f"postgres://rookery@127.0.0.1:{DATABASE_PORT}/postgres"
        finally:
            run("pg_ctl", "stop", "--mode=immediate")


@contextmanager
def filled(binary: str, out: Path, store: str, variables: dict[str, str]) -> Iterator[Path]:
    """Fills a store, writes what is expected of it, and lends the folder in which the router ran."""
    callback = ThreadingHTTPServer((HOSTS[store], CALLBACK_PORT), Callback)
    callback.socket.listen(128)
    threading.Thread(target=callback.serve_forever, daemon=True).start()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copy(Path(__file__).with_name("config.toml"), folder)
        expected = fill(lambda: Router(binary, folder, variables), f"http://{HOSTS[store]}:{CALLBACK_PORT}")
        (out / f"{store}.json").write_text(json.dumps(expected, indent=2) + "\n")
        yield folder


def main(binary: str, out: Path) -> None:
    out.mkdir(exist_ok=True)
    with filled(binary, out, "embedded", {}) as folder:
        pack = ["tar", "--sparse", "--owner=0", "--group=0", "--numeric-owner", "-czf", str(out / "embedded.tar.gz")]
        subprocess.run([*pack, "-C", folder, "data"], check=True)
    with postgres() as url, filled(binary, out, "postgres", {"ROOKERY_STORAGE__POSTGRES": url}):
        dump = subprocess.check_output(["pg_dump", "--no-owner", "--schema=rookery", url])
        # Older versions of psql do not know these commands.
        dump = re.sub(rb"(?m)^\\(un)?restrict .*\n", b"", dump)
        (out / "postgres.sql.gz").write_bytes(gzip.compress(dump))


if __name__ == "__main__":
    main(os.path.abspath(sys.argv[1]), Path(sys.argv[2]))
