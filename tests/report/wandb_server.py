"""As much of a W&B server as the real client needs to open, resume and end runs, on loopback."""

import contextlib
import gzip
import json
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        zipped = self.headers["Content-Encoding"] == "gzip"
        request = json.loads(gzip.decompress(body) if zipped else body)
        if self.path == "/graphql":
            self.answer({"data": self.query(request["query"], request.get("variables"))})
        elif self.server.refuses_data:
            self.answer({}, 400)
        else:
            run = self.server.runs[self.path.split("/")[-2]]
            files = request.get("files", {})
            lines = files.get("wandb-history.jsonl", {}).get("content", [])
            run["history"] += map(json.loads, lines)
            for line in files.get("wandb-summary.json", {}).get("content", []):
                run["summary"] = json.loads(line)
            run["exit_code"] = request.get("exitcode", run["exit_code"])
            self.answer({})

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.answer({})

    def query(self, query, given):
        if "upsertBucket" in query:
            self.server.runs[given["name"]]["project"] = given["project"]
            project = {"name": given["project"], "entity": {"name": "team"}}
            return {"upsertBucket": {"bucket": {"name": given["name"], "project": project}}}
        if "createRunFiles" in query:
            url = f"{self.server.url}/upload"
            files = [{"name": name, "uploadUrl": url} for name in given["files"]]
            return {"createRunFiles": {"uploadHeaders": [], "files": files}}
        if "historyTail" in query and (run := self.server.runs.get(given["name"])):
            bucket = {
                "name": given["name"],
                "summaryMetrics": json.dumps(run["summary"]),
                "historyLineCount": len(run["history"]),
                "historyTail": json.dumps([json.dumps(row) for row in run["history"][-1:]]),
                "eventsTail": "[]",
                "eventsLineCount": 0,
                "logLineCount": 0,
                "config": "{}",
                "wandbConfig": '{"t": 1}',
            }
            return {"model": {"bucket": bucket}}
        return {}

    def answer(self, content, code=200):
        body = json.dumps(content).encode()
        self.send_response(code)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.runs = defaultdict(lambda: {"history": [], "summary": {}, "exit_code": None})
        server.url, server.refuses_data = f"http://127.0.0.1:{server.server_port}", False
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
