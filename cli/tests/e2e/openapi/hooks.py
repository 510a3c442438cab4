"""Keeps schemathesis's requests short, and the cluster away from any address that it makes up."""

import os

import schemathesis


@schemathesis.hook
def before_call(context, case, kwargs):
    if isinstance(case.body, dict) and "address" in case.body:
        case.body["address"] = os.environ["CLOSED_ADDRESS"]
    for fields in (case.body, case.query):
        if isinstance(fields, dict) and "wait" in fields:
            fields["wait"] = "0s"
    # Each later request would take a debug build many seconds.
    if isinstance(case.body, dict) and case.body.get("partitions") in range(9, 10_001):
        case.body["partitions"] = 8
