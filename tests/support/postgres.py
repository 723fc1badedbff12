"""A real PostgreSQL on loopback, and its standbys."""

import os
import signal
import subprocess
from contextlib import suppress
from uuid import uuid4

import psutil

from tests.support.processes import Process, eventually, free_port, program

_SETTINGS = """
listen_addresses = '127.0.0.1'
unix_socket_directories = ''
max_connections = 200
shared_buffers = 32MB
dynamic_shared_memory_type = mmap  # Or a killed server would leave files in /dev/shm.
fsync = off  # The tests kill processes, and never the machine.
wal_keep_size = 64MB
"""
_ACCESS = """
host all postgres 127.0.0.1/32 trust
host replication postgres 127.0.0.1/32 trust
host all all 127.0.0.1/32 scram-sha-256
"""


def unprivileged(name, *arguments):
    """A command. PostgreSQL refuses to run as root, so root runs it as nobody, with access to all files."""
    command = [program(name), *map(str, arguments)]
    if os.geteuid() != 0:
        return command
    nobody = ["--reuid=65534", "--regid=65534", "--clear-groups"]
    access = ["--securebits=+no_setuid_fixup", "--inh-caps=+dac_override", "--ambient-caps=+dac_override"]
    return [program("setpriv"), *nobody, *access, *command]


def run(command):
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


class Postgres(Process):
    """Keeps its data in `folder`, and starts from what is there. Only the user postgres needs no password."""

    def __init__(self, folder, port=None, launcher=()):
        """`launcher` is a command that runs the server, such as `unshare`."""
        self.port = port or free_port()
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"
        self.data = folder / "postgres"
        folder.mkdir(parents=True, exist_ok=True)
        if not self.data.exists():
            flags = ["--username=postgres", "--encoding=UTF8", "--no-locale", "--no-sync", "--wal-segsize=1"]
            run(unprivileged("initdb", *flags, self.data))
            (self.data / "postgresql.conf").write_text(_SETTINGS)
            (self.data / "pg_hba.conf").write_text(_ACCESS)
        command = unprivileged("postgres", "-D", self.data, "-p", self.port)
        super().__init__([*launcher, *command], folder / "postgres.log")
        eventually(self._is_ready)

    def _is_ready(self):
        assert self.process.poll() is None, self.log
        return subprocess.run([program("pg_isready"), "--quiet", "--dbname", self.url]).returncode == 0

    def sql(self, *statements, url=None):
        """Runs each in a transaction of its own, and returns the rows as text."""
        commands = [f"--command={statement}" for statement in statements]
        return run([program("psql"), "-XAtq", "--set=ON_ERROR_STOP=1", *commands, url or self.url])

    def database(self):
        """The URL of a new, empty database."""
        name = f"test_{uuid4().hex[:12]}"
        self.sql(f"CREATE DATABASE {name}")
        return f"{self.url.rpartition('/')[0]}/{name}"

    def configure(self, **settings):
        changes = [f"ALTER SYSTEM SET {name} = '{value}'" for name, value in settings.items()]
        self.sql(*changes, "SELECT pg_reload_conf()")
        eventually(lambda: all(self.sql(f"SHOW {name}") == value for name, value in settings.items()))

    def standby(self, folder, port=None):
        """A copy in another folder. From now on, a commit here waits until the copy has it."""
        folder.mkdir(parents=True, exist_ok=True)
        flags = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--dbname", self.url]
        run(unprivileged("pg_basebackup", *flags, "--pgdata", folder / "postgres"))
        standby = Postgres(folder, port)
        self.configure(synchronous_standby_names="*")
        eventually(lambda: "sync" in self.sql("SELECT sync_state FROM pg_stat_replication").split())
        return standby

    def promote(self):
        """Makes a standby a primary, which waits for no standby of its own."""
        self.configure(synchronous_standby_names="")
        assert self.sql("SELECT pg_promote()") == "t"

    def signal(self, number):
        """Signals all its processes, and returns them. Each has a process group of its own."""
        if self.process.poll() is not None:
            return []
        self.process.send_signal(signal.SIGSTOP)  # So that it starts no more of them meanwhile.
        children = psutil.Process(self.process.pid).children()
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.send_signal(number)
        self.process.send_signal(number)
        if number != signal.SIGSTOP:
            self.process.send_signal(signal.SIGCONT)
        return children

    def kill(self):
        children = self.signal(signal.SIGKILL)
        self.process.wait()
        eventually(lambda: all(map(_has_ended, children)))  # A new server refuses to start until then.

    def __exit__(self, *error):
        """As abrupt as `kill`, but it gives back its shared memory, of which a machine has few segments."""
        self.signal(signal.SIGCONT)
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()


def _has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
