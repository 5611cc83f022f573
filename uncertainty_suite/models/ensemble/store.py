"""An ensemble's folder: a manifest, and a `.keras` file for each member.

Only the process that holds the lock writes here, and only by renaming a finished file. Workers
never do, so neither a killed worker nor a task that runs twice can harm a member.
"""

import io
import json
import os
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from uncertainty_suite.core.checks import check_count
from uncertainty_suite.core.files import (
    PARTIAL_PREFIX,
    PathLike,
    atomic_write,
    local_path,
    once_unused,
)

FORMAT = "uncertainty_suite.ensemble"
VERSION = 1
MANIFEST = "ensemble.json"
LOCK = ".ensemble.lock"
CONFIG = "config.json"
WEIGHTS = "model.weights.h5"
UNBUILT = "none"
"""The fingerprint of a member that has no weights yet."""

_MOST_LISTED = 8
_PARTIAL = re.compile(rf"{re.escape(PARTIAL_PREFIX)}\w+-(member-\d+\.keras|{re.escape(MANIFEST)})")


class EnsembleError(RuntimeError):
    """Some members failed, or cannot be read. What the others did has been kept.

    Attributes:
        failed: The ids of those members, in order.
        tracebacks: For each of them, the traceback or the reason, as text.
        results: For each member that finished, its report or result.
    """

    def __init__(
        self,
        message: str,
        tracebacks: Mapping[int, str] | None = None,
        results: Mapping[int, Any] | None = None,
    ) -> None:
        super().__init__(message)
        self.tracebacks = dict(sorted((tracebacks or {}).items()))
        self.failed = list(self.tracebacks)
        self.results = dict(sorted((results or {}).items()))

    @property
    def summary(self) -> str:
        """The message on one line, without the traceback that may follow it."""
        first, *rest = (line.strip() for line in str(self).partition("\n\n")[0].split("\n"))
        return " ".join([first, *(line.removesuffix(".") + "." for line in rest)])


def itemize(reasons: Mapping[int, str]) -> str:
    """For an error message: a line with the reason for each of the first few members."""
    lines = [f"  member {id_}: {reasons[id_]}" for id_ in sorted(reasons)[:_MOST_LISTED]]
    if len(reasons) > _MOST_LISTED:
        lines.append(f"  and {len(reasons) - _MOST_LISTED} more")
    return "\n".join(lines)


def chosen_ids(models: Iterable[int] | None, num_models: int) -> list[int]:
    """The ids that a user's `models=` names, checked and in order. None names all."""
    if models is None:
        return list(range(num_models))
    if not isinstance(models, Iterable):
        raise TypeError(f"models must be a list of members' ids such as [0, 2], got {models!r}.")
    ids = sorted(check_count("Each id in models", id_, minimum=0) for id_ in models)
    if not ids or ids[-1] >= num_models or len(set(ids)) < len(ids):
        raise ValueError(f"models must name ids from 0 to {num_models - 1}, each once, got {ids}.")
    return ids


@dataclass(frozen=True)
class Member:
    """A member's file, as it was when the folder was scanned. No model is loaded for it.

    Attributes:
        file_state: The file's inode, size and time, which tell if it has been replaced since.
        revision: How often the member has been changed since it was created.
        fingerprint: Equal only for members with equal weights.
        labelled: Whether the zip comment holds the revision and the fingerprint. If Keras alone
            saved the file it does not, and equal weights may then differ in fingerprint.
        content: The file's bytes, for a worker that cannot see the folder.
    """

    id: int
    path: Path
    size: int
    file_state: tuple[int, ...]
    revision: int
    fingerprint: str
    labelled: bool
    content: bytes | None = field(default=None, repr=False, compare=False)

    @property
    def identity(self) -> tuple[Any, ...]:
        """Equal only for the same file in the same state."""
        return self.path, self.file_state

    def with_content(self) -> "Member":
        """A copy that carries the file's bytes."""
        with self.unchanged():
            return replace(self, content=self.path.read_bytes())

    @contextmanager
    def archive(self) -> Iterator[zipfile.ZipFile]:
        """Open the file. Reading an entry checks its checksum."""
        file = self.path if self.content is None else io.BytesIO(self.content)
        with self.unchanged(), zipfile.ZipFile(file) as archive:
            yield archive

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Wraps code that reads the file, and raises if it is damaged or was replaced meanwhile."""
        try:
            yield
        except zipfile.BadZipFile as error:
            raise ValueError(
                f"{self.path} is damaged ({error}). Restore it from a copy, or make it again "
                f"with create(..., models=[{self.id}])."
            ) from error
        if self.content is None and _file_state(self.path.stat()) != self.file_state:
            raise RuntimeError(
                f"{self.path} was changed during this call. Call again once the process that "
                "is changing the ensemble has finished."
            )


@dataclass(frozen=True)
class Manifest:
    """What `ensemble.json` says."""

    num_models: int
    seed: int | None


class Scan(NamedTuple):
    """The members whose files are whole, and by id what is wrong with each of the others."""

    members: list[Member]
    faults: dict[int, str]


class Store:
    """Reads and writes one folder."""

    def __init__(self, folder: PathLike) -> None:
        self.folder = local_path(folder).expanduser().resolve()
        if self.folder.is_file():
            raise NotADirectoryError(f"Expected an ensemble's folder, but {folder} is a file.")

    def path(self, id_: int) -> Path:
        return self.folder / f"member-{id_}.keras"

    def manifest(self) -> Manifest | None:
        """What the manifest says, or None if there is none."""
        path = self.folder / MANIFEST
        try:
            entries = json.loads(path.read_bytes())
            if entries["format"] != FORMAT:
                raise ValueError(f"its format is {entries['format']!r}")
            if type(entries["version"]) is not int:
                raise ValueError(f"version is {entries['version']!r}")
            if entries["version"] <= VERSION:
                count, seed = entries["num_models"], entries["seed"]
                if type(count) is not int or count < 1:
                    raise ValueError(f"num_models is {count!r}")
                if seed is not None and (type(seed) is not int or seed < 0):
                    raise ValueError(f"seed is {seed!r}")
                return Manifest(count, seed)
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise ValueError(
                f"{path} is not an ensemble's manifest, or is damaged ({cause}). If it is "
                "damaged, mend or delete it: LazyEnsemble(num_models, folder, seed=...) writes it "
                "again and keeps the members. Otherwise choose another folder."
            ) from error
        raise ValueError(
            f"{path} has format version {entries['version']}, but this release reads up to "
            f"{VERSION}. Upgrade uncertainty-suite."
        )

    def open(self, num_models: int, seed: int | None, delete_existing: bool) -> Manifest:
        """Return the manifest, and first write one if there is none or if `delete_existing`.

        Otherwise nothing is written or locked, so a read-only folder can be opened.
        """
        if delete_existing or self.manifest() is None:
            self.folder.mkdir(parents=True, exist_ok=True)
            with self._locked(wait=not delete_existing):
                old, present = self.manifest(), self.ids_on_disk()
                if delete_existing:
                    for id_ in present:
                        if id_ < (old.num_models if old else num_models):
                            once_unused(self.path(id_).unlink)
                elif old is None and present and present[-1] >= num_models:
                    raise ValueError(
                        f"num_models is {num_models}, but {self.path(present[-1])} exists. "
                        f"Pass num_models={present[-1] + 1}, or choose another folder."
                    )
                if delete_existing or old is None:
                    self.write_manifest(num_models, seed)
        return self.check_size(num_models)

    def stored_size(self) -> int:
        """How many members an existing ensemble has."""
        if (manifest := self.manifest()) is None:
            raise FileNotFoundError(
                f"Expected an ensemble's folder, but {self.folder} holds no ensemble.json. "
                "LazyEnsemble(num_models, folder) starts one, and keeps any members that are there."
            )
        if uncounted := self.scan([manifest.num_models]).members:
            raise ValueError(
                f"ensemble.json counts {manifest.num_models} members, but {uncounted[0].path} is "
                "one more. Correct num_models there, or move the file out of the folder."
            )
        return manifest.num_models

    def check_size(self, num_models: int) -> Manifest:
        """Return the manifest, or raise if it is gone or counts another number of members."""
        if (manifest := self.manifest()) is None:
            raise FileNotFoundError(
                f"{self.folder / MANIFEST} is gone. If the folder was moved, open it again there."
            )
        if manifest.num_models != num_models:
            raise ValueError(
                f"num_models is {num_models}, but {self.folder} holds an ensemble of "
                f"{manifest.num_models}. Pass that number or another folder, or start afresh with "
                "delete_existing=True."
            )
        return manifest

    def write_manifest(self, num_models: int, seed: int | None) -> None:
        entries = {"format": FORMAT, "version": VERSION, "num_models": num_models, "seed": seed}
        with atomic_write(self.folder / MANIFEST) as partial:
            partial.write_text(json.dumps(entries, indent=2) + "\n")

    def ids_on_disk(self) -> list[int]:
        found = (re.fullmatch(r"member-(0|[1-9]\d*)\.keras", p.name) for p in self.folder.iterdir())
        return sorted(int(match[1]) for match in found if match)

    def write(self, id_: int, content: bytes) -> None:
        with atomic_write(self.path(id_)) as partial:
            partial.write_bytes(content)

    def scan(self, ids: Iterable[int]) -> Scan:
        """Look at the files of these members, without loading them."""
        members, faults = [], {}
        for id_ in ids:
            try:
                members.append(self._member(id_))
            except FileNotFoundError:
                faults[id_] = f"{self.path(id_).name} is missing"
            except (zipfile.BadZipFile, KeyError):
                faults[id_] = f"{self.path(id_).name} is truncated or damaged"
        return Scan(members, faults)

    def members(self, ids: Iterable[int]) -> list[Member]:
        """All of these members, or an error that names those that are missing or truncated."""
        members, faults = self.scan(ids)
        if faults:
            raise EnsembleError(
                f"The ensemble in {self.folder} is incomplete:\n{itemize(faults)}\n"
                "Make them with create(create_function, resume=True), or restore the files.",
                faults,
            )
        return members

    @contextmanager
    def changing(self, num_models: int) -> Iterator[None]:
        """Hold the folder's lock for writing. The system releases it if this process is killed."""
        self.check_size(num_models)
        with self._locked():
            self.check_size(num_models)
            yield

    @contextmanager
    def _locked(self, wait: bool = False) -> Iterator[None]:
        lock = filelock.FileLock(self.folder / LOCK)
        try:
            lock.acquire(timeout=2 if wait else 0)
        except filelock.Timeout:
            raise EnsembleError(
                f"Another process or thread is changing the ensemble in {self.folder}. Nothing "
                "was changed by this call: try again once the other has finished."
            ) from None
        try:
            for path in self.folder.iterdir():
                if _PARTIAL.fullmatch(path.name):  # half written by a process that was killed
                    once_unused(path.unlink)
            yield
        finally:
            lock.release()

    def _member(self, id_: int) -> Member:
        with self.path(id_).open("rb") as file, zipfile.ZipFile(file) as archive:
            status = os.fstat(file.fileno())
            checksum = archive.getinfo(WEIGHTS).CRC
            label = re.fullmatch(rb"revision=(\d+) weights=(\w+)", archive.comment)
        revision, fingerprint = (int(label[1]), label[2].decode()) if label else (0, str(checksum))
        state = _file_state(status)
        return Member(
            id_, self.path(id_), status.st_size, state, revision, fingerprint, bool(label)
        )


def label(path: Path, revision: int, fingerprint: str) -> None:
    """Note a member's revision and fingerprint in its archive's comment, which Keras ignores."""
    with zipfile.ZipFile(path, "a") as archive:
        archive.comment = f"revision={revision} weights={fingerprint}".encode()


def _file_state(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns
