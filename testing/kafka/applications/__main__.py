"""Runs real applications of Kafka, each against a new cluster, and checks what they put out."""

import argparse
import json
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

from . import connect, flink, mirror, spring, streams, tools
from .rig.cluster import Cluster, Kafka, Tidelog
from .rig.sandbox import REPOSITORY, Sandbox

# Each returns a few words on what it has seen, or raises.
CHECKS: dict[str, Callable[[Sandbox, Cluster], str]] = {
    "streams": streams.check,
    "streams-once": streams.check_exactly_once,
    "flink": flink.check,
    "connect": connect.check,
    "spring": spring.check,
    "tools": tools.check,
    "mirror": mirror.check,
}


def build_tidelog() -> Path:
    command = ["cargo", "build", "--release", "--locked", "--bin=tidelog", "--message-format=json-render-diagnostics"]
    lines = subprocess.run(command, cwd=REPOSITORY, stdout=subprocess.PIPE, check=True).stdout.splitlines()
    return next(Path(path) for line in lines if (path := json.loads(line).get("executable")))


def passes(name: str, start_cluster: Callable[[Sandbox], Cluster]) -> bool:
    folder, began = Path(tempfile.mkdtemp(prefix=f"kafka-{name}-")), time.monotonic()
    try:
        with closing(Sandbox(folder)) as sandbox:
            seen = CHECKS[name](sandbox, start_cluster(sandbox))
    except Exception as error:  # noqa: BLE001 - whatever stops one application, the others are still to run
        (folder / "failure.log").write_text(traceback.format_exc())
        print(f"{name:12} FAILED {time.monotonic() - began:4.0f} s  {error}; the logs are in {folder}", flush=True)
        return False
    shutil.rmtree(folder, ignore_errors=True)
    print(f"{name:12} passed {time.monotonic() - began:4.0f} s  {seen}", flush=True)
    return True


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/kafka-applications", description=__doc__)
    target = parser.add_mutually_exclusive_group()
    target.add_argument("--tidelog", type=Path, metavar="BINARY", help="the binary to run [default: build one]")
    target.add_argument("--kafka", action="store_true", help="run against a real Kafka, to prove the checks")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(CHECKS)} [default: all]")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in CHECKS]:
        parser.error(f"there is no application named {unknown[0]}")

    # As an exception, either signal lets the sandbox end its processes.
    for ending in signal.SIGTERM, signal.SIGHUP:
        signal.signal(ending, signal.default_int_handler)
    start_cluster: Callable[[Sandbox], Cluster] = Kafka
    if not arguments.kafka:
        start_cluster = partial(Tidelog, (arguments.tidelog or build_tidelog()).resolve())
    outcomes = [passes(name, start_cluster) for name in arguments.names or CHECKS]
    return 0 if all(outcomes) else 1


sys.exit(main())
