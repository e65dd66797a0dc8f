"""The driver's and the supervisor's sides of the fork server, which `jobs/fork_server.py` describes."""

import json
import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from ablation.storage.schema import from_plain
from ablation.study.launch.worker_command import worker_environment
from ablation.study.record.ledger import Attempt
from ablation.study.record.processes import MESSAGE_BYTES, Process, python_command
from ablation.study.record.study import Study

DOOR = "ABLATION_FORK_SERVER"  # tells a supervisor which of its file descriptors leads to the server

_ROOM_FOR_A_NAME = " " * 128
_STATUS_SECONDS = 10.0  # for the server to report on a worker that has died

_servers: dict[Path, "ForkServer"] = {}


class ForkServer:
    """It starts with the first job that needs it, whose supervisor is charging all the while."""

    def __init__(self, study: Study) -> None:
        self._study = study
        self._is_usable = study.plan.forks_jobs and sys.platform == "linux"
        self._process: subprocess.Popen[bytes] | None = None
        self._door: socket.socket | None = None

    def door(self, attempt: Attempt) -> int | None:
        """What the attempt's supervisor is to inherit, if anything. A server that was killed is started again."""
        if self._process and (status := self._process.poll()) is not None:
            self._is_usable = status in (-signal.SIGKILL, -signal.SIGTERM)
            self.close()
        if self._is_usable and not self._door:
            self._start(attempt.log)
        return self._door.fileno() if self._door else None

    def close(self) -> None:
        """The server ends once its last worker has."""
        if self._door and self._process:
            self._door.close()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(0.5)
        self._door = self._process = None

    def _start(self, log: Path) -> None:
        self._door, inside = _socket_pair()
        working_dir = Path(self._study.plan.working_dir)
        with inside, log.open("ab") as output:
            self._process = subprocess.Popen(
                python_command("ablation.study.jobs.fork_server", self._study.folder, _ROOM_FOR_A_NAME),
                stdin=inside.fileno(),
                stdout=output,
                stderr=output,
                env=worker_environment(self._study.plan),
                cwd=working_dir if working_dir.is_dir() else None,
                start_new_session=True,
            )


@contextmanager
def fork_server(study: Study) -> Iterator[ForkServer]:
    """The study's one server. It lasts as long as the outermost of these, so several waves can share it."""
    if study.folder in _servers:
        yield _servers[study.folder]
        return
    _servers[study.folder] = ForkServer(study)
    with closing(_servers[study.folder]) as server:
        try:
            yield server
        finally:
            del _servers[study.folder]


class ForkedWorker:
    """A worker that was asked of the server. Once `process` is known, it can be waited for like a child."""

    def __init__(self, door: int) -> None:
        self.process: Process | None = None
        self.returncode: int | None = None
        self._line, other_end = _socket_pair()
        with socket.socket(fileno=door) as server, other_end, suppress(OSError):  # a dead server shows on the line
            socket.send_fds(server, [b"w"], [other_end.fileno()])

    def has_answer(self, seconds: float) -> bool:
        """If so, `process` is the new worker, or None if the server gave none."""
        if not self._has_message(seconds):
            return False
        if isinstance(answer := self._message(), dict):
            self.process = from_plain(Process, answer)
        return True

    def begin(self, study: Study, attempt: Attempt, environment: Mapping[str, str]) -> None:
        order = {
            "study": str(study.folder),
            "attempt": attempt.folder.name,
            "log": str(attempt.log),
            "working_dir": study.plan.working_dir,
            "environment": dict(environment.items() - os.environ.items()),
        }
        with suppress(OSError):  # it has died, which waiting shows
            self._line.send(json.dumps(order).encode())

    def has_exited(self, seconds: float) -> bool:
        if self.returncode is None and (self._has_message(seconds) or not (self.process and self.process.is_alive())):
            status = self._message() if self._has_message(_STATUS_SECONDS) else None
            # Without a status the server was killed too. What the worker stored then decides.
            self.returncode = status if isinstance(status, int) else -signal.SIGKILL
        return self.returncode is not None

    def close(self) -> None:
        self._line.close()

    def _has_message(self, seconds: float) -> bool:
        return bool(select.select([self._line], [], [], seconds)[0])

    def _message(self) -> object:
        with suppress(OSError, ValueError):
            return json.loads(self._line.recv(MESSAGE_BYTES))
        return None


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
