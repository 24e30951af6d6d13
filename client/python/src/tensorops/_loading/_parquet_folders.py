"""Which files of a folder hold a Parquet table's rows, and what its partitions' names say."""

import json
import re
import stat
from pathlib import Path
from typing import Any
from urllib.parse import unquote

# Tables whose files also hold deleted or uncommitted rows, by the folder that holds their log.
_TABLE_LOGS = {
    "_delta_log": "a Delta table",
    ".hoodie": "a Hudi table",
    "_spark_metadata": "the output of a Spark stream",
}
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def find_parts(path: Path) -> list[Path]:
    """The committed parts, in the order of their numbers, or else `path` if it is no folder.

    Raises ValueError for a folder whose committed rows cannot be told from the others.
    """
    if path.is_dir():
        inner = path.resolve()
        _check_not_iceberg(path, inner)
        is_partition = True
        for outer in inner.parents:
            is_partition &= "=" in inner.name
            _check_table(path, outer, "is inside", check_finished=is_partition)
            _check_not_iceberg(path, inner := outer)
    return _walk(path)


def partitions(root: Path, part: Path) -> dict[str, str | None]:
    """The values in the folders named COLUMN=VALUE between `root` and `part`. A null is None."""
    folders = (name.partition("=") for name in part.relative_to(root).parts[:-1])
    return {
        unquote(column): None if value == _NULL_PARTITION else unquote(value, errors="strict")
        for column, equals, value in folders
        if equals
    }


def _walk(path: Path) -> list[Path]:
    if not stat.S_ISDIR(path.stat().st_mode):
        return [path]
    _check_table(path, path, "is", check_finished=True)
    _check_not_iceberg(path, path / "data")
    entries = [entry for entry in sorted(path.iterdir(), key=_by_number) if not _is_hidden(entry)]
    return [part for entry in _committed(path, entries) for part in _walk(entry)]


def _is_hidden(path: Path) -> bool:
    # A partition's column may start with an underscore too.
    return path.name.startswith(".") or (path.name.startswith("_") and "=" not in path.name)


def _by_number(path: Path) -> list[Any]:
    return [int(run) if i % 2 else run for i, run in enumerate(re.split(r"([0-9]+)", path.name))]


def _check_table(path: Path, folder: Path, relation: str, *, check_finished: bool) -> None:
    for log, kind in _TABLE_LOGS.items():
        if (folder / log).exists():
            raise _not_plain(path, f"{relation} {kind} ({folder / log})")
    if check_finished and (folder / "_temporary").exists():
        raise ValueError(
            f"{path}: {folder / '_temporary'} exists, so the job that writes it has not finished"
        )


def _check_not_iceberg(path: Path, data: Path) -> None:
    if data.name == "data" and any((log := data.with_name("metadata")).glob("*.metadata.json")):
        raise _not_plain(path, f"belongs to an Iceberg table ({log})")


def _not_plain(path: Path, what: str) -> ValueError:
    return ValueError(
        f"{path}: it {what}, whose files include deleted or uncommitted rows; read the table "
        "with its own engine, and write it as plain Parquet"
    )


def _committed(folder: Path, entries: list[Path]) -> list[Path]:
    """Leaves out the files that Databricks has replaced, or has not committed.

    It writes _started_ID when a job begins, and _committed_ID, which lists the files that the job
    added and removed, when it ends. Each file has "tid-ID" in its name.
    """
    commits = list(folder.glob("_committed_*"))
    markers = [*commits, *folder.glob("_started_*")]
    if not (jobs := {marker.name.rpartition("_")[2] for marker in markers}):
        return entries
    added: set[str] = set()
    removed: set[str] = set()
    for commit in commits:
        try:
            changes = json.loads(commit.read_bytes())
            added.update(changes["added"])
            removed.update(changes.get("removed", ()))
        except (KeyError, TypeError, ValueError, RecursionError):
            raise ValueError(f"{commit}: it does not list the files that were committed") from None
    live = added - removed
    if absent := sorted(str(name) for name in live if not (folder / str(name)).exists()):
        raise ValueError(f"{folder}: it lacks {absent[0]}, which a _committed_ file lists")
    for entry in entries:
        job = re.search(r"tid-(\d+)", entry.name)
        is_known = entry.name in added or entry.name in removed or (job and job[1] in jobs)
        if not is_known and not entry.is_dir():
            raise ValueError(
                f"{entry}: no _committed_ file lists it, so it may be uncommitted; remove it, or "
                "remove the _started_ and _committed_ files to load every part"
            )
    return [entry for entry in entries if entry.name in live or entry.is_dir()]
