"""What the scripts share: the cluster's addresses, REST, and waiting."""

import json
import os
import sys
import time
import urllib.error
import urllib.request

KAFKA = os.environ["KAFKA"]
PATIENCE = 90


def rest(method, path, body=None, status=200):
    """Sends a request, asserts its status, and returns its JSON."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(f"http://{os.environ['REST']}/v1/{path}", data, method=method)
    try:
        answer = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=PATIENCE)
    except urllib.error.HTTPError as error:
        answer = error
    text = answer.read()
    assert answer.status == status, (method, path, answer.status, text)
    return json.loads(text or "null")


def create(topic, **settings):
    rest("PUT", f"topics/{topic}", settings, 201)


def until(what, condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)


def chosen(functions):
    """The function that the command line names."""
    return functions[sys.argv[1]]
