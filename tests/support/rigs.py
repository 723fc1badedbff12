"""Each kind of store, set up so that things can be done to it while it is in use."""

import os
import shutil
import signal
import sqlite3
from contextlib import ExitStack, closing, contextmanager, suppress
from unittest import mock
from uuid import uuid4

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support.disks import disk_usage, filled, seemingly_filled, small_disk
from tests.support.postgres import Postgres, run, unprivileged
from tests.support.processes import Process, eventually, free_port, listening, program
from tests.support.proxy import Proxy


class Rig(ExitStack):
    url: str
    proxy = None
    """What `url` leads through, if the store is on the network."""
    flags = ()
    """What a server on this store must be started with."""

    def __init__(self, folder):
        super().__init__()
        with ExitStack() as on_failure:
            on_failure.push(self)
            self._set_up(folder)
            on_failure.pop_all()

    def lead_to(self, node):
        """The address moves, and no connection to the other node is left."""
        self.proxy.target = node.port
        self.proxy.reset()


class SqliteRig(Rig):
    def _set_up(self, folder):
        self.path = folder / "disk" / "store.db"
        self.url = f"sqlite:///{self.path}"
        self._mounted = self.enter_context(small_disk(self.path.parent, 128))
        if not self._mounted:
            self.enter_context(mock.patch("shutil.disk_usage", disk_usage))
            self.flags = ("--middleware", "tests.support.disks.StandIn")

    def full(self):
        return (filled if self._mounted else seemingly_filled)(self.path.parent)

    def locked(self):
        """Another program is in the middle of a write."""
        return self._transaction("BEGIN IMMEDIATE")

    def backed_up(self):
        """A backup is reading, so the WAL cannot be emptied."""
        return self._transaction("BEGIN")

    @contextmanager
    def _transaction(self, begin):
        with closing(sqlite3.connect(self.path, timeout=60, isolation_level=None)) as db:
            db.execute(begin)
            db.execute("SELECT count(*) FROM entries").fetchall()
            yield


class ValkeyNode(Process):
    """A server with these arguments, which keeps every write that it has answered through `kill -9`."""

    def __init__(self, folder, *arguments, port=None):
        folder.mkdir(exist_ok=True)
        self.folder, self.port = folder, port or free_port()
        self.admin = redis.Redis("127.0.0.1", self.port, retry=Retry(NoBackoff(), 0))
        flags = ["--bind", "127.0.0.1", "--port", self.port, "--dir", folder, "--repl-diskless-sync-delay", 0]
        # The default, `everysec`, holds writes back from the file while a slow disk syncs.
        flags += ["--appendonly", "yes", "--appendfsync", "no"]
        super().__init__([program("valkey-server", "redis-server"), *arguments, *flags], folder / "log")
        eventually(lambda: listening(self.port))

    def says(self, **expected):
        with suppress(redis.ConnectionError):
            return expected.items() <= self.admin.info().items()

    def kill(self):
        self.admin.close()
        super().kill()


class ValkeyRig(Rig):
    """A primary and its replica, behind one address."""

    def _set_up(self, folder):
        self.primary = self.enter_context(ValkeyNode(folder / "first"))
        self.replica = self.enter_context(
            ValkeyNode(folder / "second", "--replicaof", "127.0.0.1", self.primary.port)
        )
        self.proxy = self.enter_context(Proxy(self.primary.port))
        self.url = f"valkey://127.0.0.1:{self.proxy.port}"

    @contextmanager
    def full(self):
        self.primary.admin.config_set("maxmemory", 1)
        try:
            yield
        finally:
            self.primary.admin.config_set("maxmemory", 0)

    @contextmanager
    def down(self):
        eventually(lambda: self.primary.says(aof_rewrite_in_progress=0, aof_rewrite_scheduled=0))
        self.primary.kill()
        try:
            yield
        finally:
            self.primary = self.enter_context(ValkeyNode(self.primary.folder, port=self.primary.port))
            eventually(lambda: self.primary.says(loading=0))

    @contextmanager
    def failing_over(self):
        """The two change places and lose nothing. The address follows only on leaving."""
        eventually(lambda: self.replica.says(master_link_status="up"))
        eventually(lambda: self.primary.admin.info().get("slave0", {}).get("state") == "online")
        self.primary.admin.execute_command("FAILOVER")
        eventually(lambda: self.primary.says(role="slave", master_failover_state="no-failover"))
        self.primary, self.replica = self.replica, self.primary
        try:
            yield
        finally:
            self.proxy.target = self.primary.port

    @contextmanager
    def replica_stranded(self):
        """It goes on answering reads, but hears of no more writes."""
        self.replica.admin.config_set("masterauth", "mistaken")
        self.primary.admin.client_kill_filter(_type="replica")
        try:
            yield
        finally:
            self.replica.admin.config_set("masterauth", "")

    @contextmanager
    def split(self):
        """Both are primaries, and neither has the other's writes. On leaving, the replica's are lost."""
        self.primary.admin.set("mark", mark := uuid4().bytes)
        eventually(lambda: self.replica.says(master_link_status="up"))
        eventually(lambda: self.replica.admin.get("mark") == mark)
        self.replica.admin.replicaof("NO", "ONE")
        try:
            yield
        finally:
            self.lead_to(self.primary)
            self.replica.admin.replicaof("127.0.0.1", self.primary.port)


class PostgresRig(Rig):
    """The same for PostgreSQL. The tables are on a small disk, and the WAL is not."""

    def _set_up(self, folder):
        self.primary = self.enter_context(Postgres(folder / "first"))
        for name in ("first", "second"):
            (folder / name).mkdir(exist_ok=True)
            self._mounted = self.enter_context(small_disk(folder / name / "disk", 128))
        (tables := _tables_in(folder / "first")).mkdir()
        os.chown(tables, self.primary.data.stat().st_uid, -1)
        self.primary.sql(
            f"CREATE TABLESPACE small LOCATION '{tables}'", "CREATE DATABASE store TABLESPACE small"
        )
        self.primary.configure(wal_retrieve_retry_interval="100ms")
        self.replica = self._standby(folder / "second")
        self.proxy = self.enter_context(Proxy(self.primary.port))
        self.url = f"postgresql://postgres@127.0.0.1:{self.proxy.port}/store"

    def _standby(self, folder):
        mapping = f"--tablespace-mapping={_tables_in(self.primary.data.parent)}={_tables_in(folder)}"
        flags = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--pgdata", folder / "postgres"]
        run(unprivileged("pg_basebackup", mapping, *flags, "--dbname", self.primary.url))
        return self.enter_context(Postgres(folder))

    def full(self):
        return filled(self.primary.data.parent / "disk") if self._mounted else self._seemingly_full()

    @contextmanager
    def _seemingly_full(self):
        """As on a full disk, what fits in a page that the table already has is still taken."""
        url = f"postgresql://postgres@127.0.0.1:{self.primary.port}/store"
        self.primary.sql(
            "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE disk_full; END'",
            "CREATE TRIGGER refuse BEFORE INSERT ON turnstile_entries FOR EACH ROW "
            "WHEN (length(NEW.value) > 8000) EXECUTE FUNCTION refuse()",
            url=url,
        )
        try:
            yield
        finally:
            self.primary.sql("DROP FUNCTION refuse CASCADE", url=url)

    @contextmanager
    def down(self):
        self.primary.kill()
        try:
            yield
        finally:
            self.primary = self._restarted(self.primary)

    @contextmanager
    def failing_over(self):
        """A planned switch: the primary hands over all its WAL as it stops, and comes back as the standby."""
        old, new = self.primary, self.replica
        eventually(lambda: old.sql("SELECT state FROM pg_stat_replication") == "streaming")
        _follow(old, new)
        old.process.send_signal(signal.SIGINT)
        old.process.wait()
        new.promote()
        (old.data / "standby.signal").touch()
        self.primary, self.replica = new, self._restarted(old)
        try:
            yield
        finally:
            self.proxy.target = self.primary.port

    @contextmanager
    def replica_stranded(self):
        self.replica.configure(primary_conninfo="")
        try:
            yield
        finally:
            _follow(self.replica, self.primary)

    @contextmanager
    def split(self):
        written = self.primary.sql("SELECT pg_current_wal_lsn()")
        eventually(lambda: self.replica.sql(f"SELECT pg_last_wal_replay_lsn() >= '{written}'") == "t")
        self.replica.promote()
        try:
            yield
        finally:
            self.lead_to(self.primary)
            self.replica.__exit__()
            folder = self.replica.data.parent
            for copy in (self.replica.data, _tables_in(folder)):
                shutil.rmtree(copy)
            self.replica = self._standby(folder)

    def _restarted(self, server):
        return self.enter_context(Postgres(server.data.parent, server.port))


def _follow(standby, primary):
    standby.configure(primary_conninfo=f"host=127.0.0.1 port={primary.port} user=postgres")


def _tables_in(folder):
    return folder / "disk" / "tables"


RIGS = {"sqlite": SqliteRig, "valkey": ValkeyRig, "postgresql": PostgresRig}
