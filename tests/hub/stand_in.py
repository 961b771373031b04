"""As much of the Hub's HTTP API as pushing a model, and pulling a model or a dataset, use."""

import base64
import hashlib
import json
import re
from urllib.parse import parse_qs, unquote, urlsplit

import yaml

WRITER, READER = "hf_write", "hf_read"


class Hub:
    def __init__(self):
        self.url = None
        self.private = {}  # by repository
        self.commits = {}  # by repository: (id, files), oldest first
        self.large = {}  # by digest
        self.drops_uploads = False
        self.refusals = {}  # by repository: a status and its headers
        self.failures = {}  # by a part of a path: replies that are given first, once each
        self.cut_off = None  # the name of a file whose download breaks off
        self.fetched = []  # the names of files, once for each download that begins at their start

    def files(self, repo, revision="main"):
        return next((commit for commit in reversed(self.commits[repo]) if revision in ("main", commit[0])), None)

    def __call__(self, method, path, headers, body):
        parts, token = unquote(urlsplit(path).path).strip("/").split("/"), headers.get("Authorization", "")[7:]
        if replies := next((self.failures[part] for part in parts if self.failures.get(part)), None):
            return replies.pop(0)
        if parts[0] == "large":
            return None if self.drops_uploads else self.large.update({parts[1]: body}) or (200, b"")
        if token not in (WRITER, READER):
            return 401, {"error": "Invalid credentials"}
        if token != WRITER and (method == "POST" or parts[-1] == "write"):
            return 403, {"error": "This token can only read"}
        if parts == ["api", "repos", "create"]:
            return self.create(json.loads(body))
        if parts[2:] == ["info", "lfs", "objects", "batch"]:
            uploads = [
                each | {"actions": {"upload": {"href": f"{self.url}/large/{each['oid']}"}}}
                for each in json.loads(body)["objects"]
            ]
            return 200, {"objects": uploads}
        if parts == ["api", "validate-yaml"]:
            return self.validate(json.loads(body)["content"])
        parts = parts[2:] if parts[0] == "api" else parts[1:] if parts[0] == "datasets" else parts
        repo, (action, revision, *name) = "/".join(parts[:2]), [*parts[2:], "main", "main"][: max(2, len(parts) - 2)]
        if repo not in self.commits:
            return 404, {}, {"X-Error-Code": "RepoNotFound"}
        if repo in self.refusals:
            return self.refusals[repo][0], {}, self.refusals[repo][1]
        if action == "auth-check":
            return 200, {}
        if not (commit := self.files(repo, revision)):
            return 404, {}, {"X-Error-Code": "RevisionNotFound"}
        if action == "resolve":
            return self.resolve(*commit, "/".join(name), method, headers)
        return self.about(repo, action, *commit, body)

    def validate(self, card):
        """Two of the Hub's rules for a card's header."""
        header = yaml.safe_load(card.split("---\n")[1])
        rules = {"license": "[a-z0-9.-]+", "license_link": r"https://.+|LICENSE(\.md)?"}
        wrong = [key for key, rule in rules.items() if key in header and not re.fullmatch(rule, header[key])]
        return 400 if wrong else 200, {"errors": [{"message": f'"{key}" is not valid'} for key in wrong]}

    def resolve(self, commit, files, name, method, headers):
        if name not in files:
            return 404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
        content = files[name]
        about = {"ETag": f'"{hashlib.sha256(content).hexdigest()}"', "X-Repo-Commit": commit}
        if method == "HEAD":
            return 200, content, about
        first, _, last = headers.get("Range", "bytes=0-")[6:].partition("-")
        self.fetched += [name] * (first == "0")
        part = content[int(first) : int(last or len(content)) + 1]
        return (
            206 if "Range" in headers else 200,
            b"" if name == self.cut_off else part,
            about | {"Content-Length": len(part)},
        )

    def create(self, request):
        repo = f"{request['organization']}/{request['name']}"
        known = repo in self.commits
        self.private.setdefault(repo, request.get("private") or request.get("visibility") == "private")
        self.commits.setdefault(repo, [("0" * 40, {})])
        return 409 if known else 200, {"url": f"{self.url}/{repo}"}

    def about(self, repo, action, commit, files, body):
        if action in ("tree", "paths-info"):
            return 200, [
                {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha256(data).hexdigest()}
                for path, data in files.items()
                if action == "tree" or path in parse_qs(body.decode())["paths"]
            ]
        if action == "preupload":
            modes = [
                (each["path"], "lfs" if each["path"].endswith("safetensors") else "regular")
                for each in json.loads(body)["files"]
            ]
            return 200, {"files": [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes]}
        if action == "commit":
            return self.commit(repo, dict(files), body)
        return 200, {
            "id": repo,
            "sha": commit,
            "private": self.private[repo],
            "siblings": [{"rfilename": path} for path in files],
        }

    def commit(self, repo, files, body):
        for line in map(json.loads, body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "deletedFile":
                del files[value["path"]]
            elif kind != "header":
                files[value["path"]] = (
                    self.large[value["oid"]] if kind == "lfsFile" else base64.b64decode(value["content"])
                )
        self.commits[repo].append((commit := hashlib.sha256(body).hexdigest()[:40], files))
        return 200, {"commitOid": commit, "commitUrl": f"{self.url}/{repo}/commit/{commit}"}
