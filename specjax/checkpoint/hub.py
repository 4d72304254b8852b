"""Fetching a checkpoint from the Hugging Face hub into its cache: first the small files, and on request the weights."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self

import huggingface_hub as hub
from huggingface_hub import errors

from specjax.checkpoint import files
from specjax.errors import CheckpointError, brief

_TIMEOUT_SECONDS = 10
# `HTTPError` is the base class of whichever HTTP library this release of the client is built on.
_FAILURES = (errors.HTTPError, OSError)


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """One commit of a repository, and its folder in the cache."""

    repo: str
    folder: Path
    available: frozenset[str]  # the files on the hub; none if it did not answer, and the cached copy stands in

    @classmethod
    def of(cls, repo: str, revision: str | None, available: frozenset[str], first: str) -> Self:
        # Asking by branch records its commit for use offline. Asking by commit later costs no request once cached.
        with _explained(repo, revision):
            return cls(repo, Path(hub.hf_hub_download(repo, first, revision=revision)).parent, available)

    def fetch(self, names: Iterable[str]) -> None:
        """Those of the files that there are."""
        self._download(name for name in names if name in self.available)

    def fetch_first(self, names: Sequence[str]) -> None:
        self.fetch([name for name in names if name in self.available][:1])

    def fetch_weights(self) -> None:
        if not self.available:
            return
        weights = files.choose_weights(self.repo, self.available)
        self.fetch([weights])
        if weights.endswith(files.INDEX_SUFFIX):
            self._download(sorted(set(files.read_index(self.folder / weights).values())))

    def _download(self, names: Iterable[str]) -> None:
        with _explained(self.repo, self.folder.name):
            for name in names:
                hub.hf_hub_download(self.repo, name, revision=self.folder.name)


def fetch_settings(repo: str, revision: str | None = None) -> Snapshot:
    """All the files of a checkpoint that will be read, but for its weights."""
    available = _list(repo, revision, files.WEIGHT_FILES)
    if isinstance(available, Snapshot):
        return available
    files.choose_weights(repo, available)
    if files.CONFIG not in available:
        raise CheckpointError(f"{repo} has no {files.CONFIG}; use the model's release in Hugging Face format")
    snapshot = Snapshot.of(repo, revision, available, files.CONFIG)
    snapshot.fetch([*files.SIDE_FILES, *files.extra_templates_among(available)])
    return snapshot


def fetch_tokenizer(repo: str, revision: str | None = None) -> Path:
    available = _list(repo, revision, files.TOKEN_TABLES)
    if isinstance(available, Snapshot):
        return available.folder
    tables = [name for name in files.TOKEN_TABLES if name in available]
    if not tables:
        raise files.no_tokenizer_error(repo)
    snapshot = Snapshot.of(repo, revision, available, tables[0])
    snapshot.fetch([files.CONFIG, *files.TOKENIZER_FILES, *files.extra_templates_among(available)])
    return snapshot.folder


def fetch_file(repo: str, name: str, revision: str | None = None) -> Snapshot:
    available = _list(repo, revision, [name])
    if isinstance(available, Snapshot):
        return available
    if name not in available:
        raise CheckpointError(f"{repo} has no {name}")
    return Snapshot.of(repo, revision, available, name)


def fetch_files(repo: str, needed: str) -> Path:
    """The folder that holds one file of the newest commit."""
    return fetch_file(repo, needed).folder


def _list(repo: str, revision: str | None, one_of: Sequence[str]) -> frozenset[str] | Snapshot:
    """The files on the hub. If it does not answer, the cached copy, provided that it has one of these files."""
    if revision is not None and (not isinstance(revision, str) or not revision):
        raise CheckpointError(f"revision must be a commit, a tag or a branch, as text, not {revision!r:.60}")
    try:
        info = hub.model_info(repo, revision=revision, timeout=_TIMEOUT_SECONDS)
    except errors.HFValidationError as error:
        raise _no_id(repo) from error
    except _FAILURES as error:
        for name in one_of:
            cached = hub.try_to_load_from_cache(repo, name, revision=revision)
            if isinstance(cached, str):
                return Snapshot(repo, Path(cached).parent, frozenset())
        raise _explain(repo, revision, error) from error
    return frozenset(sibling.rfilename for sibling in info.siblings or ())


@contextlib.contextmanager
def _explained(repo: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except _FAILURES as error:
        raise _explain(repo, revision, error) from error


def _no_id(repo: str) -> CheckpointError:
    return CheckpointError(f"{repo!r} is neither a folder nor a hub id of the form owner/name")


def _explain(repo: str, revision: str | None, error: Exception) -> CheckpointError:
    if isinstance(error, errors.GatedRepoError):
        return CheckpointError(f"{repo} is gated; ask for access on its hub page, then run `hf auth login`")
    if isinstance(error, errors.RevisionNotFoundError):
        return CheckpointError(f"{repo} has no commit, tag or branch {revision!r:.80}")
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return CheckpointError(f"{repo} lacks a shard that its index names: {error.response.url}")
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return CheckpointError(f"cannot save {repo} in the hub's cache: {error.strerror}; set HF_HOME to another place")
    if "/" not in repo:  # a few old models have no owner, but this is far likelier a mistyped folder
        return _no_id(repo)
    wanted = repo if revision is None else f"{repo} at {revision}"
    if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404):
        return CheckpointError(
            f"{wanted} is neither a folder nor a model that the hub will serve; "
            "check the spelling, or run `hf auth login` if it is private"
        )
    return CheckpointError(
        f"cannot download {wanted} ({brief(error)}), and it is not cached; check the network, or pass a folder"
    )
