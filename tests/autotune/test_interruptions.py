"""`tilewright tune` as a process that is interrupted, killed, or not alone."""

import random
import signal
import time

import numpy as np
import psutil
import pytest

import tilewright as tw
from tests.autotune.jobs import count, layers, network, rows, start_job, wait_until
from tests.graphs import run_graph
from tilewright.tuning_logs import TuningLog


def stop(job, log, number, trials, delay=0.0):
    """Signal the job once the log has `trials`, and check that its trials stay and its workers go. Returns stderr."""
    with job:
        try:
            wait_until(lambda: count(log) >= trials or job.poll() is not None)
            time.sleep(delay)
            workers, committed = psutil.Process(job.pid).children(), rows(log, "uid") if count(log) else []
            job.send_signal(number)
            errors = job.communicate(timeout=60)[1]
        finally:
            job.kill()
    wait_until(lambda: not any(map(is_alive, workers)))
    if committed:
        with TuningLog.open(log, write=False) as opened:
            assert set(committed) <= {trial.uid for trial in opened.trials()}
    return errors


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_ctrl_c_loses_no_trial_and_leaves_no_worker(tmp_path, log):
    # A shell starts a background command, as the tests may be, with SIGINT ignored.
    job = start_job(tmp_path, "--trials", "5000", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    errors = stop(job, log, signal.SIGINT, trials=3)
    assert job.returncode == 130
    assert "resumes" in errors and "Traceback" not in errors


@pytest.mark.full
def test_killed_jobs_lose_no_trial_and_resume(tmp_path, log):
    rng, graph = random.Random(0), layers(97, 3, 131, 83)  # Too awkward to reach the roofline, which would end a job.
    for _ in range(20):
        # Some moments fall in the start-up, and the others in the search.
        trials, delay = (0, rng.uniform(0, 2)) if rng.random() < 0.3 else (count(log) + 1, rng.uniform(0, 0.3))
        job = start_job(tmp_path, "--trials", "5000", graph=graph)
        stop(job, log, signal.SIGKILL, trials, delay)
        assert job.returncode == -signal.SIGKILL
    before, job = count(log), start_job(tmp_path, "--trials", "4", graph=graph)
    errors = job.communicate(timeout=120)[1]
    assert (job.returncode, count(log)) == (0, before + 4), errors


@pytest.mark.full
def test_a_job_that_is_killed_in_its_search_of_the_graph_keeps_its_decisions_and_resumes(tmp_path, log):
    (graph, feeds), kept = network(), []
    for _ in range(3):
        job = start_job(tmp_path, "--seconds", "200", graph=graph)
        wait_until(lambda kept=kept: count(log) and len(rows(log, "uid", "decisions")) > len(kept))
        kept = rows(log, "uid", "decisions")
        stop(job, log, signal.SIGKILL, trials=0)
        assert set(kept) <= set(rows(log, "uid", "decisions"))
        [found] = tw.compile(graph, log=log, threads=1).run(feeds)
        np.testing.assert_allclose(found, run_graph(graph, feeds)[0], rtol=0, atol=1e-4)
    job = start_job(tmp_path, "--seconds", "15", graph=graph)
    errors = job.communicate(timeout=120)[1]
    assert job.returncode == 0, errors
    assert set(kept) <= set(rows(log, "uid", "decisions"))


@pytest.mark.full
def test_two_jobs_share_a_log(tmp_path, log):
    jobs = [start_job(tmp_path, "--trials", "12", "--seed", seed) for seed in "12"]
    errors = [job.communicate(timeout=120)[1] for job in jobs]
    assert [job.returncode for job in jobs] == [0, 0], errors
    names = rows(log, "job")
    assert [names.count(name) for name in set(names)] == [12, 12]
