"""A server's state between rounds, in one checksummed file."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from fedahp_plugins.codec.packing import pack, unpack
from fedahp_plugins.errors import MessageError, UsageError
from fedahp_plugins.files import replacing
from fedahp_plugins.plugins import Plugins
from fedahp_plugins.protocol.frame import Kind, reading, seal_in_parts, unseal_file
from fedahp_plugins.protocol.layouts import describe
from fedahp_plugins.server.run import Run
from fedahp_plugins.server.shared_model import SharedModel

Scores = dict[str, tuple[int, dict[str, float]]]


class Attachment(Protocol):
    """A host's own state, as plain data with tensors, to save and restore with the server's."""

    def dump(self) -> dict[str, Any]: ...

    def load(self, data: Mapping[str, Any]) -> None:
        """Take all of it, or raise and change nothing."""


def save(
    path: Path,
    run_id: bytes,
    run: Run,
    shared: SharedModel,
    plugins: Plugins,
    scores: Scores,
    attachment: Attachment | None,
) -> None:
    contents = {
        "run_id": run_id,
        "identity": _identity(run, shared),
        "origins": shared.origins,
        "tables": shared.tables,
        "version": shared.dump(shared.version),
        "run": run.dump(),
        "plugins": plugins.dump(),
        "scores": scores,
    }
    if attachment is not None:
        contents["attachment"] = attachment.dump()
    with replacing(path) as partial, partial.open("wb") as file:
        file.writelines(seal_in_parts(Kind.CHECKPOINT, contents))


def restore(
    path: Path, run: Run, shared: SharedModel, plugins: Plugins, attachment: Attachment | None
) -> tuple[bytes, Scores]:
    """Load all of the checkpoint, or raise and change nothing."""
    try:
        with path.open("rb") as file:
            contents = unseal_file(file, Kind.CHECKPOINT)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except MessageError as error:
        raise MessageError(f"{path} cannot be restored; use an earlier one. {error}") from error
    start = shared.origins, shared.tables
    try:
        with reading(), run.undone_on_error():
            for part, ours in _identity(run, shared).items():
                if contents["identity"][part] != ours:
                    raise UsageError(
                        f"{path} was saved by a server with another {part}, so it does not fit. "
                        "Build this server with the same unpruned model, method and codec."
                    )
            result = bytes(contents["run_id"]), dict(contents["scores"])
            shared.origins, shared.tables = contents["origins"], contents["tables"]
            shared.adopt(shared.parse(contents["version"]))
            plugins.states = dict(contents["plugins"])
            run.load(contents["run"])
            if attachment is not None and "attachment" in contents:
                attachment.load(contents["attachment"])
            return result
    except BaseException:
        shared.origins, shared.tables = start
        raise


def _identity(run: Run, shared: SharedModel) -> Any:
    config = run.config
    parts = {"model": describe(shared.whole), "method": config.method, "codec": config.codec}
    return unpack(pack(parts))  # as it will read back: tuples become lists
