"""Installs and runs the programs in `java/`. Each has a POM for its jars, and may have sources."""

import hashlib
import shutil
import subprocess
from pathlib import Path

from .sandbox import REPOSITORY, Command

KAFKA = REPOSITORY / "testing/kafka"


def install(program: str) -> Path:
    """Returns the folder with its jars and classes, which is made anew if a file of the program has changed."""
    source, folder = KAFKA / "applications/java" / program, REPOSITORY / ".tools/kafka/applications" / program
    wanted = hashlib.sha256(b"".join(file.read_bytes() for file in sorted(source.glob("*.*")))).hexdigest()
    stamp = folder / "stamp"
    if stamp.exists() and stamp.read_text() == wanted:
        return folder
    shutil.rmtree(folder, ignore_errors=True)
    subprocess.run([KAFKA / "fetch-jars", source / "pom.xml", folder], check=True)
    if sources := list(source.glob("*.java")):
        # The two warnings left out are about the libraries' jars.
        flags = ["-Xlint:all,-path,-classfile", "-Werror", "-proc:none", "--release", "17"]
        subprocess.run(["javac", *flags, "--class-path", f"{folder}/*", "-d", folder / "classes", *sources], check=True)
    stamp.write_text(wanted)
    return folder


def java(program: str, main_class: str, *arguments: str | Path) -> Command:
    folder = install(program)
    return [KAFKA / "jvm", f"{folder}/classes:{folder}/*", main_class, *arguments]
