"""Where a checkpoint's files are: a folder, or a repository of the Hugging Face hub."""

import os
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from dtypesweep.errors import InputError

Shapes = dict[str, tuple[int, ...]]


class Repository(ABC):
    @abstractmethod
    def find(self, name: str) -> Path | None: ...

    def remote_shapes(self) -> Shapes | None:
        """The tensors' shapes, where they can be had without fetching the weights."""
        return None


@dataclass(frozen=True)
class Folder(Repository):
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def find(self, name: str) -> Path | None:
        return self.path / name if os.path.isfile(self.path / name) else None


@dataclass(frozen=True)
class Hub(Repository):
    """huggingface_hub's cache, token and offline settings all apply."""

    name: str
    revision: str | None = None

    def __str__(self) -> str:
        return self.name

    def find(self, name: str) -> Path | None:
        from huggingface_hub import constants, errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.name, name, revision=self.revision))
        except errors.LocalEntryNotFoundError as error:
            # Offline, a weight file that is not cached may simply be of another layout.
            if constants.HF_HUB_OFFLINE and name != "config.json":
                return None
            cause = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else _gist(error.__cause__)
            raise self._failure(f"{name} is not cached, and cannot be fetched ({cause})") from error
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
