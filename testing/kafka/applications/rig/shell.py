"""Runs the command-line tools of Kafka against a cluster."""

import re

from .checks import Failure
from .cluster import Cluster
from .java import java
from .sandbox import Sandbox

PACKAGE = "org.apache.kafka.tools"


class Shell:
    def __init__(self, sandbox: Sandbox, cluster: Cluster) -> None:
        self._sandbox, self._address = sandbox, ["--bootstrap-server", cluster.bootstrap]
        self._batch = sandbox.start("tools", java("tools", "Batch"))

    def attempt(self, tool: str, arguments: str) -> tuple[int, str]:
        """Its exit code, and what it has printed to either stream."""
        words, log = arguments.split(), self._sandbox.log("tools")
        # The address follows a subcommand in one tool, and comes before it in another.
        words = words + self._address if tool == "ClusterTool" else self._address + words
        with log.open("a") as file:
            file.write(f"$ {tool} {arguments}\n")
        start = log.stat().st_size

        def outcome() -> re.Match[str] | None:
            return re.match(r"(.*?)\nexit (\d+)\n", log.read_bytes()[start:].decode(), re.DOTALL)

        print(f"{PACKAGE}.{tool}", *words, sep="\t", file=self._batch.stdin, flush=True)
        self._sandbox.wait_until(f"{tool} {arguments}", outcome)
        ended = outcome()
        assert ended
        return int(ended[2]), ended[1]

    def run(self, tool: str, arguments: str = "") -> list[str]:
        """The lines of a run that must succeed, with single spaces between their words."""
        code, output = self.attempt(tool, arguments)
        # Some tools report a failure and still end with 0.
        if code or "Exception" in output:
            raise Failure(f"{tool} {arguments} has ended with {code}: {' '.join(output.split())[:300]}")
        return [" ".join(line.split()) for line in output.splitlines() if line.strip()]

    def run_alone(self, tool: str, arguments: str, text: str = "") -> list[str]:
        """For the console tools, which use standard input and close their clients only as the JVM ends."""
        command = java("tools", f"{PACKAGE}.{tool}", *self._address, *arguments.split())
        return self._sandbox.run("console", command, text).splitlines()
