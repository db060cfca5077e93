"""A sandbox backend for LangChain's deepagents."""

from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox

from sandboxd import Run, errors
from sandboxd._arguments import Size
from sandboxd._loop_thread import run_async, run_blocking

FILE_ERRORS = {
    "FILE_NOT_FOUND": "file_not_found",
    "FILE_PERMISSION_DENIED": "permission_denied",
    "IS_A_DIRECTORY": "is_directory",
    "BAD_PATH": "invalid_path",
    "NOT_A_DIRECTORY": "invalid_path",
}
# These errors mean that the Run or the daemon can no longer be used. A model cannot fix that, so they are
# raised and end the agent.
FATAL_ERRORS = (errors.RunNotFound, errors.RunEnded, errors.ConnectionLost, errors.Unauthenticated)


class SandboxdBackend(BaseSandbox):
    """A deepagents backend that executes commands and stores files in a Run.

    The backend does not destroy the Run; that is up to you. The Run's image must have `python3`, which the
    base class uses. Output that is longer than `max_output` is cut to its head and its tail.
    """

    def __init__(self, run: Run, *, max_output: Size = "10MiB") -> None:
        self.run, self._max_output = run, max_output

    @property
    def id(self) -> str:
        """The id of the Run."""
        return self.run.id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """Runs a shell command, and returns its stdout and stderr merged.

        A `timeout` of 0 means the longest timeout that the Run's profile allows.
        """
        return run_blocking(self._execute(command, timeout))

    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """Works like `execute`, for asyncio. Canceling the task cancels the command."""
        # The base class would run `execute` in a thread, which a cancellation cannot stop.
        return await run_async(self._execute(command, timeout))

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        """Writes each pair of an absolute path and its content. A failure is reported in its response."""
        return [self._upload(path, content) for path, content in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        """Reads each file by its absolute path. A failure is reported in its response."""
        return [self._download(path) for path in paths]

    async def _execute(self, command: str, timeout: int | None) -> ExecuteResponse:
        run = self.run._inner
        try:
            # In deepagents, a timeout of zero means no timeout.
            limit = (await run.get_profile()).max.timeout.ToTimedelta() if timeout == 0 else timeout
            result = await run.exec(command, timeout=limit, merge_stderr=True, max_output=self._max_output)
        except FATAL_ERRORS:
            raise
        except errors.Error as error:
            return ExecuteResponse(f"sandboxd refused the command: {error}", exit_code=125)
        # The base class parses the output of its own scripts, so nothing is appended after an ordinary exit.
        output = f"{result.stdout}\n[{result.remark}]".lstrip("\n") if result.remark else result.stdout
        return ExecuteResponse(output, result.status, result.truncated)

    def _upload(self, path: str, content: bytes) -> FileUploadResponse:
        if not path.startswith("/"):
            return FileUploadResponse(path, error="invalid_path")
        try:
            self.run.files.write(path, content)
        except errors.Error as error:
            return FileUploadResponse(path, error=FILE_ERRORS.get(error.reason, str(error)))
        return FileUploadResponse(path)

    def _download(self, path: str) -> FileDownloadResponse:
        if not path.startswith("/"):
            return FileDownloadResponse(path, error="invalid_path")
        try:
            return FileDownloadResponse(path, self.run.files.read(path))
        except errors.Error as error:
            return FileDownloadResponse(path, error=FILE_ERRORS.get(error.reason, str(error)))
