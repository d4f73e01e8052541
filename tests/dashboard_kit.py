"""Serves a dashboard in a thread, queries it, and reads the data saved in a report."""

import json
import re
import threading
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

from pipetrain.dashboard.server import Dashboard


@contextmanager
def serving(folder, host="127.0.0.1"):
    served = Dashboard(Path(folder), host, 0)
    thread = threading.Thread(target=served.serve)
    thread.start()
    try:
        yield served.url
    finally:
        served.server.should_exit = True
        thread.join()


def fetch(url, path, question=None, **headers):
    """The status, the body and the headers. It always goes to loopback."""
    connection = HTTPConnection("127.0.0.1", urlsplit(url).port, timeout=60)
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    if question is None:
        connection.request("GET", path, headers=headers)
    else:
        sent = {"content-type": "application/json"} | headers
        connection.request("POST", path, json.dumps(question), sent)
    response = connection.getresponse()
    answer = response.status, response.read(), response.headers
    connection.close()
    return answer


def ask(url, name, **question):
    status, body, _ = fetch(url, f"/api/{name}", question)
    assert status == 200, body
    return json.loads(body)


def saved_in(report):
    """The answers that a report holds."""
    page = Path(report).read_text(encoding="utf-8")
    return json.loads(re.search(r'<script id="saved"[^>]*>(.*?)</script>', page)[1])
