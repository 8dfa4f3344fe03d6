"""gpuad's exception types. Each message states the cause and the remedy."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class GpuadError(Exception):
    """Base class of every expected error. The command line prints these without a traceback."""


class UsageError(GpuadError, ValueError):
    """An invalid parameter name, parameter value or call sequence."""


class DataError(GpuadError, ValueError):
    """An invalid or unreadable array, image, label file, directory or model file."""


class ImageError(DataError):
    """One or more invalid or unreadable images.

    Attributes:
        problems: One error message for each image.
    """

    def __init__(self, problems: list[str]) -> None:
        super().__init__(problems)
        self.problems = problems

    def __str__(self) -> str:
        lines = self.problems
        if len(self.problems) > 1:
            lines = [f"{len(self.problems)} images cannot be used:", *self.problems]
        return "\n  ".join(lines)


class BackendError(GpuadError, RuntimeError):
    """A backend or an optional package is unavailable or has failed."""


class SolverError(GpuadError, ArithmeticError):
    """A numerical result failed validation."""


class OutOfMemoryError(GpuadError, MemoryError):
    """An operation does not fit in memory, even at the minimum chunk size."""


def make_unknown_name_error(kind: str, name: object, valid_names: Iterable[str]) -> UsageError:
    """Build the error for an unknown name, suggesting the closest valid name.

    Args:
        kind: What the name identifies, such as "backend".
        name: The invalid name.
        valid_names: The accepted names, which the message lists.
    """
    choices = list(valid_names)
    close_matches = get_close_matches(str(name), choices, n=1, cutoff=0.5)
    suggestion = f" Did you mean {close_matches[0]!r}?" if close_matches else ""
    return UsageError(f"Unknown {kind} {name!r}.{suggestion} Choose from: {', '.join(choices)}.")


@contextmanager
def require_extra(extra: str, purpose: str) -> Iterator[None]:
    """Convert a ModuleNotFoundError into a BackendError that gives the install command.

    Args:
        extra: Name of the gpuad extra that provides the imported packages.
        purpose: Plural noun phrase for the features that need them, such as "Exports".
    """
    try:
        yield
    except ModuleNotFoundError as error:
        raise BackendError(
            f"{purpose} need {error.name}. "
            f'In gpuad\'s source directory, run: pip install ".[{extra}]"'
        ) from error
