"""Writing a file so that a reader sees all of it or none of it."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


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
