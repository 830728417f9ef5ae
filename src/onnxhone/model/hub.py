"""Where a model's name points: a local file, or one on the Hugging Face hub."""

import os
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from onnxhone.errors import OnnxhoneError

if TYPE_CHECKING:
    from huggingface_hub import HfUri

SCHEME = "hf://"

Location = str | os.PathLike[str]

_SPELLING = "write it as hf://OWNER/REPO/FILE or hf://OWNER/REPO@REVISION/FILE"
_SHARED_STORE_MARK = ".huggingface-shared-blobs"


def is_on_hub(location: Location) -> bool:
    return isinstance(location, str) and location.startswith(SCHEME)


def _parsed(location: Location) -> "HfUri":
    from huggingface_hub import parse_hf_uri

    try:
        uri = parse_hf_uri(str(location))
    except ValueError as error:
        raise OnnxhoneError(str(error).strip(), _SPELLING) from None
    if uri.type != "model" or not uri.path_in_repo or ".." in PurePosixPath(uri.path_in_repo).parts:
        raise OnnxhoneError(f"{location} names no file in a model's repository", _SPELLING)
    return uri


def without_revision(location: Location) -> str:
    uri = _parsed(location)
    return f"{SCHEME}{uri.id}/{uri.path_in_repo}"


def _download(location: Location, file: str | None = None) -> Path | None:
    """Fetch `file`, or else the model itself, from the model's repository. None if there is no such file."""
    from huggingface_hub import errors, hf_hub_download

    uri = _parsed(location)
    try:
        return Path(hf_hub_download(uri.id, file or uri.path_in_repo, revision=uri.revision))
    except errors.RevisionNotFoundError:
        raise OnnxhoneError(f"{uri.id} has no revision {uri.revision!r}", "give a branch, a tag or a commit") from None
    except (errors.LocalEntryNotFoundError, errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        if file is not None:
            return None
        raise OnnxhoneError(f"cannot fetch {location}: {error}", "check the name, your login and the network") from None
    except errors.EntryNotFoundError:
        return None
    except OSError as error:
        raise OnnxhoneError(f"cannot fetch {location}: {error}", "check the name, your login and the network") from None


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
        return _download(location, str(PurePosixPath(_parsed(location).path_in_repo).parent / name))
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
