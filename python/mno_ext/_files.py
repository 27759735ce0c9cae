"""Writing a file so that a reader sees all or none of it, and a folder with one writer."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

LOCK_FILE = "running.lock"


@contextmanager
def atomic_write(path: str | os.PathLike[str], overwrite: bool = False) -> Iterator[Path]:
    """Yield a temporary path beside `path`, and rename it to `path` if the block succeeds."""
    path = Path(path)

    def refuse_existing() -> None:
        if not overwrite and path.exists():
            raise FileExistsError(f"{path} exists; choose another name or ask to overwrite it")

    refuse_existing()
    path.parent.mkdir(parents=True, exist_ok=True)
    # The suffix stays, because numpy and matplotlib choose the format by it.
    temporary = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        refuse_existing()
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder, and keep other runs out of it. The lock dies with its process."""
    import filelock

    path = folder / LOCK_FILE
    lock = filelock.FileLock(path, blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise ValueError(
            f"another run is writing into {folder}; wait for it, or choose another folder"
        ) from None
    except OSError as error:
        reason = "it is a file" if folder.is_file() else error.strerror
        raise ValueError(f"cannot write into {folder}: {reason}") from None
    try:
        yield
    finally:
        with suppress(OSError):  # while it is held, so that it is never another run's
            path.unlink()
        lock.release()
