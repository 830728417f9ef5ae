"""Where a model's name points: a local file, or one on the Hugging Face hub."""

import os
import re
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

from onnxhone.errors import OnnxhoneError

SCHEME = "hf://"

Location = str | os.PathLike[str]

_REPOSITORY = r"([^/@]+/[^/@]+)(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?"
_ADDRESS, _WHOLE = re.compile(rf"{_REPOSITORY}/(.+)"), re.compile(rf"{SCHEME}{_REPOSITORY}/?")
_FETCH_HINT = "check the name, your login and the network"
_SHARED_STORE_MARK = ".huggingface-shared-blobs"


def is_on_hub(location: Location) -> bool:
    return isinstance(location, str) and location.startswith(SCHEME)


def is_folder(location: Location) -> bool:
    """Or a whole repository."""
    return bool(_WHOLE.fullmatch(str(location))) if is_on_hub(location) else os.path.isdir(location)  # noqa: PTH112  "" is none.


def anchor(location: Location) -> Location:
    """A file that stands for the model: itself, or a folder's config."""
    if not is_folder(location):
        return location
    return f"{str(location).rstrip('/')}/config.json" if is_on_hub(location) else Path(location, "config.json")


def folder_name(location: Location) -> str:
    whole = _WHOLE.fullmatch(str(location))
    return whole[1].partition("/")[2] if whole else Path(os.path.abspath(location)).name  # noqa: PTH100  Links keep their names.


class _Address(NamedTuple):
    repository: str
    revision: str | None
    file: str


def _parsed(location: Location) -> _Address:
    """huggingface_hub reads the same spelling, but only in versions that exporters' environments do not have yet."""
    match = _ADDRESS.fullmatch(str(location).removeprefix(SCHEME))
    if match is None or ".." in PurePosixPath(match[3]).parts:
        raise OnnxhoneError(
            f"{location} names no file", "write it as hf://OWNER/REPO/FILE or hf://OWNER/REPO@REVISION/FILE"
        )
    return _Address(match[1], match[2] and unquote(match[2]), match[3])


def repository_and_file(location: Location) -> tuple[str, str]:
    file = _parsed(location).file
    return str(location).removesuffix(f"/{file}"), file


def without_revision(location: Location) -> str:
    if whole := _WHOLE.fullmatch(str(location)):
        return f"{SCHEME}{whole[1]}"
    repository, _, file = _parsed(location)
    return f"{SCHEME}{repository}/{file}"


def _download(location: Location, file: str | None = None) -> Path | None:
    """Fetch `file`, or else the model itself, from the model's repository. None if there is no such file."""
    from huggingface_hub import errors, hf_hub_download

    repository, revision, model = _parsed(location)
    try:
        return Path(hf_hub_download(repository, file or model, revision=revision))
    except errors.RevisionNotFoundError:
        raise OnnxhoneError(f"{repository} has no revision {revision!r}", "give a branch, a tag or a commit") from None
    except (errors.LocalEntryNotFoundError, errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        if file is not None:
            return None
        raise OnnxhoneError(f"cannot fetch {location}: {error}", _FETCH_HINT) from None
    except errors.EntryNotFoundError:
        return None
    except OSError as error:
        raise OnnxhoneError(f"cannot fetch {location}: {error}", _FETCH_HINT) from None


def files_in(location: Location) -> list[str]:
    """Of a repository. Where the hub cannot be reached, those that were fetched before."""
    from huggingface_hub import constants, errors, list_repo_files, try_to_load_from_cache

    whole = _WHOLE.fullmatch(str(location))
    assert whole is not None
    repository, revision = whole[1], whole[2] and unquote(whole[2])
    try:
        return sorted(list_repo_files(repository, revision=revision))
    except errors.RevisionNotFoundError:
        raise OnnxhoneError(f"{repository} has no revision {revision!r}", "give a branch, a tag or a commit") from None
    except Exception as error:  # Those of the network differ between the library's versions.
        config = (
            None
            if isinstance(error, ValueError)
            else try_to_load_from_cache(repository, constants.CONFIG_NAME, revision=revision)
        )
        if not isinstance(config, str):
            raise OnnxhoneError(f"cannot fetch {location}: {error}", _FETCH_HINT) from None
    snapshot = Path(config).parent
    return sorted(file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*") if file.is_file())


def blob_folders(model: Path) -> list[Path]:
    """Where the files of a model in the hub's cache really are: its repository's blobs, and those that all share.

    The paths are not resolved past the repository, so a link called "blobs" leads nowhere.
    """
    folder = model.parent.resolve()
    for snapshots in folder.parents:
        repository = snapshots.parent
        if snapshots.name == "snapshots" and repository.name.startswith("models--"):
            shared = repository.parent / "blobs"
            return [repository / "blobs", *([shared] if (shared / _SHARED_STORE_MARK).is_file() else [])]
    return []


def local_path(location: Location) -> Path:
    """The file, downloaded first if it is on the hub."""
    if not is_on_hub(location):
        return Path(location)
    path = _download(location)
    if path is None:
        raise OnnxhoneError(f"{location} does not exist", "check the file's path in the repository")
    return path


def sibling(location: Location, name: str) -> Path | None:
    """The file of that relative name in the model's folder, if there is one."""
    if is_on_hub(location):
        return _download(location, str(PurePosixPath(_parsed(location).file).parent / name))
    path = Path(location).parent / name
    return path if path.is_file() else None


def companion(location: Location, name: str) -> Path | None:
    """A file such as tokenizer.json: beside the model, or at the root of its repository."""
    found = sibling(location, name)
    if found is None and is_on_hub(location):
        return _download(location, name)
    if found is None and Path(location).absolute().parent.name == "onnx":  # A downloaded repository.
        return sibling(Path(location).absolute().parent, name)
    return found
