"""A private PostgreSQL in a temporary directory."""

import os
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path

import psycopg

from tests.support.basics import SYSTEM_PATH, find_free_port, require_program


class PostgreSQL:
    def __init__(self):
        debian_directories = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
        search_path = ":".join([*map(str, debian_directories), SYSTEM_PATH])
        self._bin_directory = Path(require_program("initdb", path=search_path)).parent
        self._user = "postgres" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.
        self.port = find_free_port()

    def __enter__(self):
        self.directory = Path(tempfile.mkdtemp(prefix="postgresql-", dir="/tmp"))
        if self._user:
            shutil.chown(self.directory, self._user)
        self._run_program(
            "initdb", "--auth=trust", "--username=nbmilter", "--encoding=UTF8", "--no-sync"
        )
        self.start()
        return self

    def __exit__(self, *_):
        if (self.directory / "data" / "postmaster.pid").exists():
            self.crash()
        shutil.rmtree(self.directory)

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k {self.directory}"
        self._run_program(
            "pg_ctl", "start", "--wait", "--log", self.directory / "log", "-o", options
        )

    def crash(self):
        """Stop without a checkpoint, so that the next start performs crash recovery."""
        self._run_program("pg_ctl", "stop", "--mode=immediate")

    def create_database(self):
        """Return the URL of an empty database."""
        name = f"test_{secrets.token_hex(4)}"
        server_url = f"postgresql://nbmilter@127.0.0.1:{self.port}"
        with psycopg.connect(f"{server_url}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{server_url}/{name}"

    def _run_program(self, program, *arguments):
        command = [self._bin_directory / program, "-D", self.directory / "data", *arguments]
        process = subprocess.run(command, user=self._user, cwd="/", capture_output=True, text=True)
        assert process.returncode == 0, process.stdout + process.stderr
