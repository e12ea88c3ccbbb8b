"""Write a file so that a crash, or another writer, leaves a whole one and never a part."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fedahp_plugins.errors import UsageError

PathLike = str | os.PathLike[str]


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` if the block succeeds.

    The file keeps its permissions, and a symbolic link to it stays one.
    """
    try:
        target = Path(os.path.realpath(path))
        partial = target.with_name(f".{target.stem}.{os.urandom(4).hex()}.partial{target.suffix}")
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.touch(0o600 if target.exists() else 0o666, exist_ok=False)
            yield partial
            with partial.open("r+b") as written:
                os.fsync(written.fileno())
            with suppress(FileNotFoundError):
                shutil.copymode(target, partial)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(
            f"Cannot write {path}: {error.strerror}. Any earlier file there is untouched. "
            "Choose a writable place with enough room."
        ) from error
