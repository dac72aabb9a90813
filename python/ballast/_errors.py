import traceback
from pathlib import Path

_TRACEBACK = "\nTraceback (most recent call last):\n"


class Error(RuntimeError):
    """What Ballast raises. `code` is the gRPC status, such as "NOT_FOUND", where there is one."""

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code


class PermanentError(Error):
    """Fails the job at once. Any other exception is retried, up to `max_restarts`."""


class Abandoned(BaseException):
    """Unwinds a stage of ballast.fit after a fault. The engine then hands it out again."""


class Location(str):
    """An exception's note that says which step and samples it came from."""


def describe(error: BaseException) -> str:
    """The exception in a line, then its traceback from the user's first frame on."""
    report = traceback.TracebackException.from_exception(error)
    while report.stack and Path(report.stack[0].filename).is_relative_to(Path(__file__).parent):
        del report.stack[0]
    notes = getattr(error, "__notes__", [])
    where = "".join(f" ({note})" for note in notes if isinstance(note, Location))
    # It may carry the whole report of an exception in a loader process, or in a replica's thread.
    if isinstance(error, Error) and (not report.stack or _TRACEBACK in str(error)):
        return str(error) + where
    report.__notes__ = [note for note in notes if not isinstance(note, Location)]
    headline = "".join(report.format_exception_only()).strip().partition("\n")[0][:500]
    text = "".join(report.format()).rstrip()
    return f"{headline}{where}\n{text}".encode(errors="replace").decode()
