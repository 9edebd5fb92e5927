"""A small Hub on loopback, with the endpoints that huggingface-hub's client calls."""

import base64
import hashlib
import json
import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

WRITER, READER = "hf_writer_secret", "hf_reader_secret"
_REPO = r"(?P<repo>[^/]+/[^/]+?)"


class Hub(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.branches = {}  # by repository: the commit of each branch
        self.private = {}  # by repository
        self.commits = {}  # by commit: the content of each file
        self.blobs = {}  # by SHA-256
        self.history = {}  # by commit: its title and its parent
        self.before = {}  # by route: a function to call once, before the next such request is answered
        self.faults = []  # (route, "drop" or a status, calls to let through first), each used once
        self.calls = Counter()  # by route
        self.sent = Counter()  # bytes, by file
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()

    def commit(self, repo, files, branch="main", title="Edit on the Hub"):
        sha = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[sha] = files
        self.history[sha] = title, self.branches.get(repo, {}).get(branch)
        self.branches.setdefault(repo, {})[branch] = sha
        return sha

    def host(self, repo, folder):
        return self.commit(repo, {path.name: path.read_bytes() for path in folder.iterdir()})

    def files(self, repo, revision="main"):
        return self.commits[self.branches[repo].get(revision, revision)]

    def handle_error(self, *_):
        """A client that has read enough hangs up."""


class Handler(BaseHTTPRequestHandler):
    dropping = False
    ROUTES = (
        ("GET", "/api/whoami-v2", "whoami"),
        ("POST", "/api/repos/create", "create"),
        ("POST", "/api/validate-yaml", "validate"),
        ("GET", rf"/api/models/{_REPO}/tree/(?P<revision>[^/]+)", "tree"),
        ("GET", rf"/api/models/{_REPO}/commits/(?P<revision>[^/]+)", "log"),
        ("POST", rf"/api/models/{_REPO}/branch/(?P<name>.+)", "branch"),
        ("POST", rf"/api/models/{_REPO}/preupload/(?P<revision>.+)", "preupload"),
        ("POST", rf"/api/models/{_REPO}/commit/(?P<revision>.+)", "commit"),
        ("GET", rf"/api/models/{_REPO}(/revision/(?P<revision>.+))?", "info"),
        ("POST", rf"/{_REPO}\.git/info/lfs/objects/batch", "batch"),
        ("PUT", "/blobs/(?P<name>.+)", "put"),
        ("GET|HEAD", rf"/{_REPO}/resolve/(?P<revision>[^/]+)/(?P<name>.+)", "resolve"),
    )

    def dispatch(self):
        hub = self.server
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        route, arguments = self.find_route()
        if route is None:
            return self.reply({}, 404)
        hub.calls[route] += 1
        if route in hub.before:
            hub.before.pop(route)()

        fault = self.take_fault(route)
        self.dropping = fault == "drop"
        if self.dropping and route != "resolve":  # A download is dropped halfway, and anything else at once.
            return None
        if isinstance(fault, int):
            return self.reply({"error": "planted"}, fault, {"Retry-After": "0"})

        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if token not in (WRITER, READER) and (route == "whoami" or self.command == "POST"):
            return self.reply({"error": "Invalid credentials"}, 401)
        if token == READER and self.command == "POST":
            return self.reply({"error": "No write access"}, 403)
        if "repo" in arguments and arguments["repo"] not in hub.branches:
            return self.reply({}, 404, {"X-Error-Code": "RepoNotFound"})
        if "revision" in arguments:
            arguments["revision"] = arguments["revision"] or "main"
            if arguments["revision"] not in (*hub.branches[arguments["repo"]], *hub.commits):
                return self.reply({}, 404, {"X-Error-Code": "RevisionNotFound"})
        return getattr(self, route)(hub, **arguments)

    def find_route(self):
        """Return the name of the method that answers this request, and its arguments from the path."""
        path = unquote(urlsplit(self.path).path)
        for methods, pattern, name in self.ROUTES:
            match = re.fullmatch(pattern, path)
            if match and self.command in methods:
                return name, match.groupdict()
        return None, {}

    def take_fault(self, route):
        """Use up the first planted fault that is due, and return its status or "drop"."""
        hub = self.server
        for fault in list(hub.faults):
            fault_route, kind, calls_to_let_through = fault
            if fault_route == route and hub.calls[route] > calls_to_let_through and self.command != "HEAD":
                hub.faults.remove(fault)
                return kind
        return None

    do_GET = do_HEAD = do_POST = do_PUT = dispatch

    def reply(self, value, status=200, headers=()):
        data = value if isinstance(value, bytes) else json.dumps(value).encode()
        self.send_response(status)
        for name, text in {"Content-Length": len(data), **dict(headers)}.items():
            self.send_header(name, str(text))
        self.end_headers()
        if self.command == "HEAD":
            data = b""
        elif self.dropping:
            data = data[: len(data) // 2]
        self.wfile.write(data)
        return len(data)

    def log_message(self, *_):
        pass

    def whoami(self, hub):
        self.reply({"name": "owner", "type": "user", "orgs": []})

    def validate(self, hub):
        if "license: bogus" in json.loads(self.body)["content"]:
            return self.reply({"errors": [{"message": '"license" must be one of the known licences'}]}, 400)
        self.reply({})

    def log(self, hub, repo, revision):
        sha, entries = hub.branches[repo].get(revision, revision), []
        while sha:
            title, parent = hub.history[sha]
            entries.append({"id": sha, "title": title, "message": "", "authors": [], "date": "2026-01-01T00:00:00Z"})
            sha = parent
        self.reply(entries)

    def create(self, hub):
        request = json.loads(self.body)
        repo = f"{request['organization']}/{request['name']}"
        exists = repo in hub.branches
        if not exists:
            hub.commit(repo, {".gitattributes": b""})
            hub.private[repo] = request.get("visibility") == "private" or bool(request.get("private"))
        self.reply({"url": f"{hub.url}/{repo}"}, 409 if exists else 200)

    def info(self, hub, repo, revision):
        siblings = [{"rfilename": name} for name in hub.files(repo, revision)]
        sha = hub.branches[repo].get(revision, revision)
        self.reply({"id": repo, "sha": sha, "private": hub.private.get(repo, False), "siblings": siblings})

    def tree(self, hub, repo, revision):
        files = hub.files(repo, revision).items()
        self.reply(
            [{"type": "file", "path": name, "size": len(data), "oid": sha256(data)[:40]} for name, data in files]
        )

    def branch(self, hub, repo, name):
        hub.branches[repo].setdefault(name, hub.branches[repo]["main"])
        self.reply({})

    def preupload(self, hub, repo, revision):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
        self.reply(
            {"files": [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]}
        )

    def batch(self, hub, repo):
        objects = json.loads(self.body)["objects"]
        for blob in objects:
            if blob["oid"] not in hub.blobs:
                blob["actions"] = {"upload": {"href": f"{hub.url}/blobs/{blob['oid']}"}}
        self.reply({"transfer": "basic", "objects": objects})

    def put(self, hub, name):
        is_intact = sha256(self.body) == name
        if is_intact:
            hub.blobs[name] = self.body
        self.reply({}, 200 if is_intact else 400)

    def commit(self, hub, repo, revision):
        files = dict(hub.files(repo, revision))
        header, *lines = map(json.loads, self.body.splitlines())
        if header["value"].get("parentCommit") not in (None, hub.branches[repo][revision]):
            return self.reply({"error": "A commit has happened since"}, 412)
        for line in lines:
            kind, value = line["key"], line["value"]
            if kind == "deletedFile":
                del files[value["path"]]
            else:
                files[value["path"]] = (
                    hub.blobs[value["oid"]] if kind == "lfsFile" else base64.b64decode(value["content"])
                )
        sha = hub.commit(repo, files, revision, header["value"]["summary"])
        self.reply({"commitOid": sha, "commitUrl": f"{hub.url}/{repo}/commit/{sha}"})

    def resolve(self, hub, repo, revision, name):
        headers = {"X-Repo-Commit": hub.branches[repo].get(revision, revision)}
        data = hub.files(repo, revision).get(name)
        if data is None:
            return self.reply({}, 404, headers | {"X-Error-Code": "EntryNotFound"})
        headers["ETag"] = f'"{sha256(data)}"'
        status = 200
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if span:
            first = int(span[1])
            last = int(span[2] or len(data) - 1)
            headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
            data = data[first : last + 1]
            status = 206
        hub.sent[name] += self.reply(data, status, headers)


def sha256(data):
    return hashlib.sha256(data).hexdigest()
