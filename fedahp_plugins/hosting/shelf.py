"""Keep the saved states of any number of clients out of memory."""

from __future__ import annotations

import hashlib
import sqlite3
import weakref

from fedahp_plugins.protocol.frame import Kind, unseal

_CHECKSUM_BYTES = 4
#: SQLite takes no value of a gigabyte.
_PART_BYTES = 1 << 26
_TABLES = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE parts (digest BLOB PRIMARY KEY, data BLOB);
    CREATE TABLE uses (client TEXT, digest BLOB);
    CREATE INDEX by_client ON uses (client);
    CREATE INDEX by_digest ON uses (digest);
    CREATE TRIGGER drop_unused AFTER DELETE ON uses
    WHEN NOT EXISTS (SELECT 1 FROM uses WHERE digest = old.digest)
    BEGIN DELETE FROM parts WHERE digest = old.digest; END;
"""


class Shelf:
    """What `Client.to_bytes` gave, in a nameless temporary file. Equal models are stored once."""

    def __init__(self) -> None:
        self._store = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        self._store.executescript(_TABLES)
        weakref.finalize(self, self._store.close)

    def put(self, key: str, saved: bytes) -> None:
        self.discard(key)
        model = unseal(saved, Kind.CLIENT_STATE, stored=True)[2]
        whole, end = memoryview(saved), len(saved) - _CHECKSUM_BYTES
        for section in whole[: end - len(model)], model, whole[end:]:
            for start in range(0, len(section), _PART_BYTES):
                part = section[start : start + _PART_BYTES]
                digest = hashlib.sha256(part).digest()
                self._store.execute("INSERT OR IGNORE INTO parts VALUES (?, ?)", (digest, part))
                self._store.execute("INSERT INTO uses VALUES (?, ?)", (key, digest))

    def get(self, key: str) -> bytes | None:
        query = (
            "SELECT data FROM uses JOIN parts USING (digest) WHERE client = ? ORDER BY uses.rowid"
        )
        return b"".join(data for (data,) in self._store.execute(query, (key,))) or None

    def discard(self, key: str) -> None:
        self._store.execute("DELETE FROM uses WHERE client = ?", (key,))
