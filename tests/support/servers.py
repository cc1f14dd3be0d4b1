"""Loopback stand-ins for the Hugging Face Hub and Supabase's REST API, with faults on request."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "the-token-that-the-server-knows"


@dataclass
class Fault:
    """For the requests whose `METHOD path` matches. `action` is a status, "cut", or a function that ends in a cut."""

    pattern: str
    action: object
    times: int = 1
    skip: int = 0
    after_acting: bool = False
    headers: dict = field(default_factory=dict)


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        server, url = self.server, urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        line = f"{self.command} {url.path}"
        with server.guard:
            server.requests.append(line)
            fault = server.fault_for(line)
            if not fault or fault.after_acting:
                status, content, *headers = server.respond(line, parse_qs(url.query), self.headers, body)
        if fault and not isinstance(fault.action, int):
            if callable(fault.action):
                fault.action()
            return  # the connection closes without an answer
        if fault:
            status, content, headers = fault.action, b"<html>a proxy's page</html>", [fault.headers]
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"content-length": len(content), **(headers[0] if headers else {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_PATCH = do_POST = do_PUT = answer

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.faults, self.requests, self.guard = [], [], threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def fault_for(self, line):
        for fault in self.faults:
            if fault.times and re.search(fault.pattern, line):
                fault.skip -= 1
                if fault.skip < 0:
                    fault.times -= 1
                    return fault


@dataclass
class Repo:
    private: bool
    branches: dict = field(default_factory=lambda: {"main": {".gitattributes": b""}})
    commits: list = field(default_factory=list)

    @property
    def files(self):
        return self.branches["main"]

    @property
    def sha(self):
        return f"{len(self.commits):040}"


def _is_large(path):
    return path.endswith((".parquet", ".safetensors"))


def _entry(path, content):
    entry = {"type": "file", "path": path, "size": len(content)}
    if _is_large(path):  # git has only a pointer
        large = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}
        return entry | {"oid": "0" * 40, "lfs": large}
    return entry | {"oid": hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()}


class Hub(_Server):
    """Large files travel by Git LFS, which the client uses with HF_HUB_DISABLE_XET=1."""

    PAGE = 4

    def __init__(self):
        super().__init__()
        self.repos, self.objects = {}, {}
        self.variables = {"HF_ENDPOINT": self.url, "HF_TOKEN": TOKEN, "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1"}

    def respond(self, line, query, headers, body):
        if line.startswith("PUT /storage/"):  # a signed address, which gets no token
            self.objects[hashlib.sha256(body).hexdigest()] = body
            return 200, {}
        if headers.get("authorization") != f"Bearer {TOKEN}":
            message = "Invalid credentials in Authorization header"
            return 401, {"error": message}, {"x-error-message": message}
        if line == "POST /api/validate-yaml":
            return 200, {"errors": [], "warnings": []}
        if line == "POST /api/repos/create":
            asked = json.loads(body)
            name = f"{asked.get('type', 'model')}s/{asked['organization']}/{asked['name']}"
            status = 409 if name in self.repos else 200
            self.repos.setdefault(name, Repo(asked.get("visibility") == "private"))
            return status, {"url": f"{self.url}/{name.removeprefix('models/')}"}
        if line.endswith(".git/info/lfs/objects/batch"):
            objects = json.loads(body)["objects"]
            for wanted in objects:
                if wanted["oid"] not in self.objects:
                    wanted["actions"] = {"upload": {"href": f"{self.url}/storage/{wanted['oid']}"}}
            return 200, {"transfer": "basic", "objects": objects}
        line = re.sub(r" /(?=[^/]+/[^/]+/resolve/)", " /models/", line)  # a model's files have no such prefix
        found = re.fullmatch(r"\w+ (?:/api)?/(\w+/[^/]+/[^/]+)(?:/([\w-]+)/([^/]+)/?(.*))?", line)
        if not found or found[1] not in self.repos:
            return 404, {}, {"x-error-code": "RepoNotFound"}
        name, verb, revision, path = (unquote(part or "") for part in found.groups())
        repo = self.repos[name]
        if verb == "branch":
            status = 409 if revision in repo.branches else 200
            repo.branches.setdefault(revision, dict(repo.files))
            return status, {}
        if (files := repo.branches.get("main" if revision in ("", repo.sha) else revision)) is None:
            return 404, {}, {"x-error-code": "RevisionNotFound"}
        match verb:
            case "" | "revision":
                return 200, {"id": name.partition("/")[2], "private": repo.private, "sha": repo.sha}
            case "tree":
                return self._tree(line, files, path, query)
            case "paths-info":
                return 200, [_entry(path, files[path]) for path in parse_qs(body.decode())["paths"] if path in files]
            case "preupload":
                modes = {
                    file["path"]: "lfs" if _is_large(file["path"]) else "regular" for file in json.loads(body)["files"]
                }
                return 200, {"files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in modes.items()]}
            case "commit":
                return self._commit(repo, files, body)
            case "resolve" if path in files:
                span = re.fullmatch(r"bytes=(\d+)-(\d*)", headers.get("range", "bytes=0-"))
                content = files[path][int(span[1]) : int(span[2]) + 1 if span[2] else None]
                return 200, content, {"x-repo-commit": repo.sha, "etag": hashlib.sha1(files[path]).hexdigest()}
        return 404, {}, {"x-error-code": "EntryNotFound", "x-repo-commit": repo.sha}

    def _tree(self, line, files, folder, query):
        entries = [
            {"type": "directory", "path": p, "oid": "1" * 40} for p in {p.rpartition("/")[0] for p in files} - {""}
        ]
        entries += [_entry(path, content) for path, content in sorted(files.items())]
        recursive = query.get("recursive", [""])[0].lower() == "true"
        entries = [e for e in entries if e["path"].rpartition("/")[0] == folder or (recursive and not folder)]
        end = int(query.get("cursor", [0])[0]) + self.PAGE
        link = f'<{self.url}{line.split()[1]}?recursive={recursive}&cursor={end}>; rel="next"'
        return 200, entries[end - self.PAGE : end], {"link": link} if entries[end:] else {}

    def _commit(self, repo, files, body):
        header, *changes = map(json.loads, body.splitlines())
        if header["value"].get("parentCommit", repo.sha) != repo.sha:
            return 412, {"error": "A commit has happened since. Please refresh and try again."}
        after = dict(files)
        for change in changes:
            path, value = change["value"]["path"], change["value"]
            if change["key"] == "deletedFile":
                del after[path]
            elif change["key"] == "file":
                after[path] = base64.b64decode(value["content"])
            elif value["oid"] in self.objects:
                after[path] = self.objects[value["oid"]]
            else:
                return 400, {"error": "The LFS pointer points to a file that does not exist"}
        files.clear()
        files.update(after)
        repo.commits.append((header["value"]["summary"], sorted(change["value"]["path"] for change in changes)))
        return 200, {"commitUrl": f"{self.url}/org/name/commit/{repo.sha}", "commitOid": repo.sha}


class Supabase(_Server):
    """PostgREST over the columns and constraints of OpenThoughts-Agent's tables. A column with `!` is NOT NULL."""

    def __init__(self):
        super().__init__()
        made = "id name! updated_at created_by! creation_location! creation_time"
        self.columns = {
            "agents": "id name! updated_at agent_version_hash description",
            "datasets": f"{made} data_location! generation_parameters! generation_status dataset_type!",
            "models": f"{made} is_external! weights_location! description agent_id! base_model_id dataset_id "
            "training_type training_status training_start! training_end training_parameters! wandb_link "
            "traces_location_s3 dataset_names",
        }
        self.tables = {table: [] for table in self.columns}
        self.may_update = True

    def respond(self, line, query, headers, body):
        def refusal(status, code, message):
            return status, {"code": code, "message": message, "details": None, "hint": None}

        if (headers.get("apikey"), headers.get("authorization")) != (TOKEN, f"Bearer {TOKEN}"):
            return 401, {"message": "Invalid API key", "hint": "Double check your Supabase API key."}
        method, table = line.split(" /rest/v1/")
        rows, columns = self.tables[table], self.columns[table].split()
        if method == "GET":
            return 200, [row for row in rows if query["name"] == [f"eq.{row['name']}"]]
        row = json.loads(body)
        if unknown := row.keys() - {column.rstrip("!") for column in columns}:
            return refusal(400, "PGRST204", f"Could not find the '{min(unknown)}' column of '{table}'")
        if method == "PATCH":  # a row that a policy protects is not found
            chosen = [other for other in rows if self.may_update and query["id"] == [f"eq.{other['id']}"]]
            for other in chosen:
                other.update(row)
            return 200, chosen
        if empty := [column for column in columns if column[-1] == "!" and row.get(column[:-1]) is None]:
            return refusal(400, "23502", f"null value in column {empty[0]}")
        ids = {other["id"] for others in self.tables.values() for other in others}
        if any(value and value not in ids for column, value in row.items() if column.endswith("_id")):
            return refusal(409, "23503", "violates foreign key constraint")
        if row["id"] in ids:
            return refusal(409, "23505", "duplicate key value violates unique constraint")
        rows.append(row)
        return 201, [row]
