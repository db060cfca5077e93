"""A sandbox backend for LangChain's deepagents."""

from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox

from sandboxd import Run, errors
from sandboxd._bridge import wait, wait_async
from sandboxd._options import Size

FILE_ERRORS = {
    "FILE_NOT_FOUND": "file_not_found",
    "FILE_PERMISSION_DENIED": "permission_denied",
    "IS_A_DIRECTORY": "is_directory",
    "BAD_PATH": "invalid_path",
    "NOT_A_DIRECTORY": "invalid_path",
}
# The Run or the daemon is gone. No model can mend that, so it ends the agent.
FATAL = (errors.RunNotFound, errors.RunEnded, errors.ConnectionLost, errors.Unauthenticated)


class SandboxdBackend(BaseSandbox):
    """Gives an agent a Run, which stays yours to destroy. The base class needs `python3` in it."""

    def __init__(self, run: Run, *, max_output: Size = "10MiB") -> None:
        self.run, self._max_output = run, max_output

    @property
    def id(self) -> str:
        return self.run.id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        return wait(self._execute(command, timeout))

    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        # The base class would use a thread, which a cancel does not reach.
        return await wait_async(self._execute(command, timeout))

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [self._upload(path, content) for path, content in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [self._download(path) for path in paths]

    async def _execute(self, command: str, timeout: int | None) -> ExecuteResponse:
        run = self.run._twin
        try:
            # To deepagents, zero means no timeout.
            limit = (await run.get_profile()).max.timeout.ToTimedelta() if timeout == 0 else timeout
            result = await run.exec(command, timeout=limit, merge_stderr=True, max_output=self._max_output)
        except FATAL:
            raise
        except errors.Error as error:
            return ExecuteResponse(f"sandboxd refused the command: {error}", exit_code=125)
        # The base class parses the output of its own scripts, so nothing is added after a plain exit.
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
