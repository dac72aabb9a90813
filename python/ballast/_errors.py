import traceback
from pathlib import Path

# The coordinator keeps 4,000 bytes of a cause.
_LONGEST_TRACEBACK = 3000


class Error(RuntimeError):
    """What Ballast raises. `code` is the gRPC status, such as "NOT_FOUND", where there is one."""

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code


class PermanentError(Error):
    """Fails the job at once. Any other exception is retried, up to `max_restarts`."""


class Abandoned(BaseException):
    """Unwinds a stage of ballast.fit after a fault. The engine then hands it out again."""


def describe(error: BaseException) -> str:
    """The exception in a line, then its traceback from the user's first frame on."""
    report = traceback.TracebackException.from_exception(error)
    while report.stack and Path(report.stack[0].filename).parent == Path(__file__).parent:
        del report.stack[0]
    if isinstance(error, Error) and not report.stack:
        return str(error)
    headline = "".join(report.format_exception_only()).strip().partition("\n")[0][:500]
    text = "".join(report.format()).rstrip()
    if len(text) > _LONGEST_TRACEBACK:
        traceback.print_exception(error)
        text = "...\n" + text[-_LONGEST_TRACEBACK:].partition("\n")[2]
    return f"{headline}\n{text}".encode(errors="replace").decode()
