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

Scores = dict[str, tuple[float, dict[str, float]]]
_MUST_FIT = "model", "method", "codec"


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
    finished: bool,
) -> None:
    contents = {
        "run_id": run_id,
        "identity": _identity(run, shared),
        "fingerprint": shared.fingerprint,
        "finished": finished or run.round == run.config.num_rounds,
        "origins": shared.start,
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
    path: Path,
    run: Run,
    shared: SharedModel,
    plugins: Plugins,
    attachment: Attachment | None,
    asked: bool,
) -> tuple[bytes, Scores]:
    """Load all of the checkpoint, or raise and change nothing.

    Unless the user `asked` for this file, it must be of this very job.
    """
    try:
        with path.open("rb") as file:
            contents = unseal_file(file, Kind.CHECKPOINT)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except MessageError as error:
        raise MessageError(f"{path} cannot be restored; use an earlier one. {error}") from error
    before = shared.start, shared.fingerprint
    try:
        with reading(), run.undone_on_error():
            _check_job(path, contents, run, shared, asked)
            result = bytes(contents["run_id"]), dict(contents["scores"])
            shared.start = contents["origins"]
            shared.fingerprint = contents.get("fingerprint", shared.fingerprint)
            # Format versions 1 and 2 kept the unrounded embedding tables apart.
            shared.adopt(shared.parse({"pristine": contents.get("tables")} | contents["version"]))
            plugins.states = dict(contents["plugins"])
            run.load(contents["run"])
            if attachment is not None and "attachment" in contents:
                attachment.load(contents["attachment"])
            return result
    except BaseException:
        shared.start, shared.fingerprint = before
        raise


def _check_job(
    path: Path, contents: Mapping[str, Any], run: Run, shared: SharedModel, asked: bool
) -> None:
    saved = contents["identity"]
    for part, ours in _identity(run, shared).items():
        if saved.get(part, ours) == ours or (asked and part not in _MUST_FIT):
            continue
        raise UsageError(
            f"{path} was saved by a server with another {part}, so it is another job's. Name a "
            "new file for this one, or build this server as that one was, with the unpruned model."
        )
    # A restarted program may draw new starting weights, but only an unfinished run is restarted.
    if contents.get("finished") and contents["fingerprint"] != shared.fingerprint and not asked:
        raise UsageError(
            f"{path} holds a finished run from other starting weights, and going on from it would "
            "replace yours. Name a new file, or call Server.restore to train that run further."
        )


def _identity(run: Run, shared: SharedModel) -> Any:
    config = run.config
    parts = {"model": describe(shared.whole), "method": config.method, "codec": config.codec}
    parts |= {"architecture": shared.view.architecture, "seed": config.seed}
    parts["privacy"] = config.privacy
    return unpack(pack(parts))  # as it will read back: tuples become lists
