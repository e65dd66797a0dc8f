import multiprocessing

import pytest

from ablation.study.record.ledger import Charge, Ending, Reservation, read_attempts, reserve
from ablation.study.record.processes import Process

PROCESSES = 64


def claim(study, job):
    return reserve(
        study, Reservation(job=job, number=1, devices=1, reserved=9, limit=9, launcher=Process.current(), at=0)
    )


def charge(attempt, seconds):
    attempt.charge(Charge(at=0, device_seconds=seconds, process=Process.current()))


@pytest.mark.system
def test_64_processes_lose_no_charge_and_one_alone_wins_a_contested_attempt(tmp_path):
    context = multiprocessing.get_context("fork")
    together = context.Barrier(PROCESSES)

    def work(index):
        together.wait()
        if won := claim(tmp_path, "contested"):
            charge(won, 0.5)
            (tmp_path / f"winner{index}").touch()
        own = claim(tmp_path, f"job{index}")
        for seconds in range(50):
            charge(own, index + seconds)
        own.end(Ending(status="completed"))

    processes = [context.Process(target=work, args=(index,)) for index in range(PROCESSES)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    charged = {attempt.reservation.job: attempt.device_seconds for attempt in read_attempts(tmp_path)}
    assert charged == {f"job{index}": index + 49 for index in range(PROCESSES)} | {"contested": 0.5}
    assert len(list(tmp_path.glob("winner*"))) == 1


def test_a_torn_or_zeroed_tail_leaves_the_last_whole_charge(tmp_path):
    attempt = claim(tmp_path, "job")
    charge(attempt, 3)
    for damage in (b'{"at": 1, "device_seconds": 7', bytes(10_000)):
        with (attempt.folder / "charges.jsonl").open("ab") as file:
            file.write(damage)
        assert read_attempts(tmp_path)[0].device_seconds == 3
    charge(attempt, 4)
    assert read_attempts(tmp_path)[0].device_seconds == 4


@pytest.mark.parametrize("kept", [0, 0.6])
def test_an_endings_total_stands_when_the_charges_are_cut_short(tmp_path, kept):
    attempt = claim(tmp_path, "job")
    charge(attempt, 3)
    charge(attempt, 7)
    attempt.end(Ending(status="completed"))
    charges = (attempt.folder / "charges.jsonl").read_bytes()
    (attempt.folder / "charges.jsonl").write_bytes(charges[: int(kept * len(charges))])
    assert read_attempts(tmp_path)[0].device_seconds == 7


def test_an_open_attempt_commits_its_reservation_and_a_closed_one_its_charge(tmp_path):
    attempt = claim(tmp_path, "job")
    assert [(each.device_seconds, each.committed) for each in read_attempts(tmp_path)] == [(0, 9)]
    charge(attempt, 2)
    attempt.end(Ending(status="failed"))
    attempt.end(Ending(status="interrupted"))
    assert [(each.committed, each.ending.status) for each in read_attempts(tmp_path)] == [(2, "failed")]
