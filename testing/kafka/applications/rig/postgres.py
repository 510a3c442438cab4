"""A PostgreSQL server for change data capture."""

import os
import shutil
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from .sandbox import REPOSITORY, Sandbox


def program(name: str) -> str:
    return shutil.which(name, path=REPOSITORY / ".tools/conda/bin") or name


class Postgres:
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self.port = sandbox.port()
        self._address = [f"--host={sandbox.host}", f"--port={self.port}", "--username=postgres"]

    def is_ready(self) -> bool:
        return subprocess.run([program("pg_isready"), "--quiet", *self._address], check=False).returncode == 0

    def run(self, sql: str) -> None:
        self._sandbox.run("psql", [program("psql"), "--no-psqlrc", "--set=ON_ERROR_STOP=1", *self._address], sql)


@contextmanager
def start_postgres(sandbox: Sandbox) -> Iterator[Postgres]:
    # It refuses to run as root. In a user namespace root has another id, and still owns its files.
    user = ["unshare", "--map-user=nobody", "--map-group=65534"] if os.geteuid() == 0 else []
    postgres, data = Postgres(sandbox), sandbox.folder / "postgres"
    flags = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync"]
    sandbox.run("initdb", [*user, program("initdb"), *flags, data])
    with (data / "postgresql.conf").open("a") as settings:
        settings.write(f"listen_addresses = '{sandbox.host}'\nport = {postgres.port}\nunix_socket_directories = ''\n")
        settings.write("wal_level = logical\n")
    # The default admits only 127.0.0.1, and where a connection comes from is the kernel's choice.
    (data / "pg_hba.conf").write_text("host all all 127.0.0.0/8 trust\n")
    server = sandbox.start("postgres", [*user, program("postgres"), "-D", data])
    try:
        sandbox.wait_until("PostgreSQL to serve", postgres.is_ready)
        yield postgres
    finally:
        # Unlike a kill, this takes its children and its shared memory with it.
        sandbox.stop(server, signal.SIGQUIT)
