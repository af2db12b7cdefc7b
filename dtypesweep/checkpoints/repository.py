"""Where a checkpoint's files are: a folder, or a repository of the Hugging Face hub."""

import os
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from dtypesweep.errors import InputError
from dtypesweep.files import reading
from dtypesweep.spec.tensors import Shapes


class Repository(ABC):
    @abstractmethod
    def find(self, name: str) -> Path | None: ...

    def listing(self) -> list[Path]:
        """Gives the files at the top, where they can be had without fetching them."""
        return []

    def lacks(self, wanted: str) -> InputError:
        """Gives the error for something that was not found."""
        return InputError(f"{self} has no {wanted}")

    def remote_shapes(self) -> Shapes | None:
        """Gives the tensors' shapes, where they can be had without fetching the weights."""
        return None


@dataclass(frozen=True)
class Folder(Repository):
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def find(self, name: str) -> Path | None:
        return self.path / name if os.path.isfile(self.path / name) else None

    def listing(self) -> list[Path]:
        with reading(self.path):
            return sorted(path for path in self.path.iterdir() if path.is_file())


@dataclass
class Hub(Repository):
    """huggingface_hub's cache, token and offline settings all apply."""

    name: str
    revision: str | None = None
    # Why the hub cannot be reached. From then on only the cache is searched.
    _outage: str | None = None
    _revision_is_current: bool = False

    def __str__(self) -> str:
        return self.name

    def find(self, name: str) -> Path | None:
        from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

        try:
            # The cache remembers absent files. Asking a hub that is down costs half a minute.
            known = try_to_load_from_cache(self.name, name, revision=self.revision)
            if self._revision_is_current and not isinstance(known, str | None):
                return None
            cached = self._outage is not None
            path = hf_hub_download(self.name, name, revision=self.revision, local_files_only=cached)
            self._revision_is_current = True
            return Path(path)
        except errors.LocalEntryNotFoundError as error:
            # A file that is not cached may simply belong to another layout. A mirror says that a
            # file is absent with a bare 404, which the library takes for an outage.
            answer = getattr(error.__cause__, "response", None)
            if not cached and getattr(answer, "status_code", None) != HTTPStatus.NOT_FOUND:
                offline = constants.HF_HUB_OFFLINE
                self._outage = "HF_HUB_OFFLINE is set" if offline else _gist(error.__cause__)
            return None
        except errors.EntryNotFoundError:
            return None
        except errors.GatedRepoError as error:
            raise self._failure("it is gated: accept its terms, and set HF_TOKEN") from error
        except errors.RepositoryNotFoundError as error:
            raise self._failure("no such repository, or it is private (set HF_TOKEN)") from error
        except errors.RevisionNotFoundError as error:
            raise self._failure(f"no revision {self.revision!r}") from error
        except Exception as error:  # the HTTP library, and so its errors, differ between releases
            raise self._failure(f"cannot fetch {name}: {_gist(error)}") from error

    def lacks(self, wanted: str) -> InputError:
        if self._outage:
            return self._failure(f"cannot fetch ({self._outage}), and the cache has no {wanted}")
        return self._failure(f"it has no {wanted}")

    def _failure(self, cause: str) -> InputError:
        return InputError(f"{self.name} is not a path here, and as a hub id: {cause}")

    def remote_shapes(self) -> Shapes | None:
        from huggingface_hub import get_safetensors_metadata

        try:
            files = get_safetensors_metadata(self.name, revision=self.revision).files_metadata
        except Exception:  # offline, or PyTorch files: fetching them will work or say why not
            return None
        return {k: tuple(v.shape) for file in files.values() for k, v in file.tensors.items()}


def _gist(error: BaseException | None) -> str:
    return " ".join(str(error).split())[:200]


def is_hub_id(text: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", text, re.ASCII)) and not os.path.exists(text)
