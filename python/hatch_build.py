"""Generates the package `tidelog.v1` from the .proto files while a wheel is built."""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Stubs(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._folder = TemporaryDirectory()
        protos = Path(self.root).parent / "proto"
        files = sorted(file.relative_to(protos) for file in protos.glob("tidelog/v1/*.proto"))
        outputs = [f"--{kind}_out={self._folder.name}" for kind in ("python", "pyi", "grpc_python")]
        subprocess.run([sys.executable, "-m", "grpc_tools.protoc", "-I.", *outputs, *files], cwd=protos, check=True)
        package = Path(self._folder.name, "tidelog", "v1")
        (package / "__init__.py").touch()
        build_data["force_include"][str(package)] = "tidelog/v1"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()
