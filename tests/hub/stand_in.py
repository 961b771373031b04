"""As much of the Hub's HTTP API as pushing and pulling a model use."""

import base64
import hashlib
import json
from urllib.parse import unquote, urlsplit

WRITER, READER = "hf_write", "hf_read"


class Hub:
    def __init__(self):
        self.url = None
        self.private = {}  # by repository
        self.commits = {}  # by repository: (id, files), oldest first
        self.large = {}  # by digest
        self.drops_uploads = False
        self.refusals = {}  # by repository: a status and its headers

    def files(self, repo, revision="main"):
        return next((commit for commit in reversed(self.commits[repo]) if revision in ("main", commit[0])), None)

    def __call__(self, method, path, headers, body):
        parts, token = unquote(urlsplit(path).path).strip("/").split("/"), headers.get("Authorization", "")[7:]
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
            return 200, {}
        parts = parts[2:] if parts[0] == "api" else parts
        repo, (action, revision, *name) = "/".join(parts[:2]), [*parts[2:], "main", "main"][: max(2, len(parts) - 2)]
        if repo not in self.commits:
            return 404, {}, {"X-Error-Code": "RepoNotFound"}
        if repo in self.refusals:
            return self.refusals[repo][0], {}, self.refusals[repo][1]
        if action == "auth-check":
            return 200, {}
        if not (commit := self.files(repo, revision)):
            return 404, {}, {"X-Error-Code": "RevisionNotFound"}
        return self.about(repo, action, *commit, "/".join(name), body)

    def create(self, request):
        repo = f"{request['organization']}/{request['name']}"
        known = repo in self.commits
        self.private.setdefault(repo, request.get("private") or request.get("visibility") == "private")
        self.commits.setdefault(repo, [("0" * 40, {})])
        return 409 if known else 200, {"url": f"{self.url}/{repo}"}

    def about(self, repo, action, commit, files, name, body):
        if action == "resolve":
            if name not in files:
                return 404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
            return 200, files[name], {"ETag": f'"{hashlib.sha256(files[name]).hexdigest()}"', "X-Repo-Commit": commit}
        if action == "tree":
            return 200, [
                {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha256(data).hexdigest()}
                for path, data in files.items()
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
