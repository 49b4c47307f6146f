"""Measuring on a real Dask scheduler and workers, which listen on the loopback interface only."""

import datetime
import json
import platform
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import dask
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from distributed import Client

from tests.autotune.jobs import assert_multiplies, count, matmul, network, rows, tune, wait_until
from tilewright.autotune import cluster
from tilewright.errors import ExecutionError, TargetError
from tilewright.runtime.host import usable_cores
from tilewright.tuning_logs import TuningLog


@contextmanager
def dask_cluster(folder, workers, *tls):
    """Yields the scheduler's address, and the processes by name."""
    with ExitStack() as stack:

        def start(*arguments):
            local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
            process = subprocess.Popen([sys.executable, "-m", "dask", *arguments, *local, *tls], cwd=folder)
            stack.callback(process.wait)
            stack.callback(process.kill)
            return process

        file = folder / "scheduler.json"
        scheduler = start("scheduler", "--port", "0", "--scheduler-file", file)
        wait_until(lambda: file.exists() and file.read_text().rstrip().endswith("}"))
        address = json.loads(file.read_text())["address"]
        processes = {name: start("worker", address, "--no-nanny", "--name", name) for name in "ab"[:workers]}
        with Client(address, set_as_default=False) as client:
            client.wait_for_workers(workers, timeout=60)
        yield address, {**processes, "scheduler": scheduler}


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with dask_cluster(tmp_path_factory.mktemp("cluster"), 1) as started:
        yield started


@pytest.fixture
def address(running):
    return running[0]


def test_a_job_measures_on_the_cluster(address, log):
    result = tune(matmul(), log, trials=6, cluster=address)
    assert (result.trials, count(log), result.failures) == (6, 6, {})
    assert result.after <= result.before
    assert_multiplies(result.model, matmul())


def test_workers_of_other_hardware_are_refused(address, log):
    foreign = "cpu:neoverse-n1" if platform.machine() == "x86_64" else "cpu:x86-64-v3"
    with pytest.raises(TargetError, match=r"no worker in the cluster can measure.*\n  tcp://127.0.0.1"):
        tune(matmul(), log, target=foreign, trials=1, cluster=address)


def test_workers_with_too_few_cores_are_refused(address, log):
    with pytest.raises(TargetError, match="too few for"):
        tune(matmul(), log, threads=usable_cores() + 1, trials=1, cluster=address)


def test_an_address_where_nothing_listens(log, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 0.3)
    with socket.socket() as reserved, pytest.raises(TargetError, match="cannot connect to the Dask scheduler"):
        reserved.bind(("127.0.0.1", 0))
        tune(matmul(), log, trials=1, cluster=f"tcp://127.0.0.1:{reserved.getsockname()[1]}")


def lose_the_scheduler(address, scheduler, number, log, monkeypatch):
    """It gets the signal as the second trial is logged."""
    add, finished = TuningLog.add, []

    def add_and_signal(self, trial):
        finished.append(trial.uid)
        if len(finished) == 2:
            monkeypatch.setattr(cluster, "ANSWER_SECONDS", 1)
            monkeypatch.setattr(cluster, "CONNECT_SECONDS", 1)
            scheduler.send_signal(number)
        return add(self, trial)

    monkeypatch.setattr(TuningLog, "add", add_and_signal)
    with pytest.raises(ExecutionError, match="lost the Dask scheduler"):
        tune(matmul(), log, trials=100, cluster=address)
    assert len(finished) >= 2 and rows(log, "uid") == finished and "crash" not in rows(log, "status")


def test_a_frozen_scheduler_ends_the_job(running, log, monkeypatch):
    address, processes = running
    try:
        lose_the_scheduler(address, processes["scheduler"], signal.SIGSTOP, log, monkeypatch)
    finally:
        processes["scheduler"].send_signal(signal.SIGCONT)


@pytest.mark.full
def test_a_killed_scheduler_ends_the_job(tmp_path, log, monkeypatch):
    with dask_cluster(tmp_path, 1) as (address, processes):
        lose_the_scheduler(address, processes["scheduler"], signal.SIGKILL, log, monkeypatch)


@pytest.mark.full
def test_a_job_outlives_a_worker(tmp_path, log):
    with dask_cluster(tmp_path, 2) as (address, workers), Client(address, set_as_default=False) as client:
        with ThreadPoolExecutor(1) as pool:
            job = pool.submit(tune, matmul(), log, trials=24, cluster=address)
            wait_until(lambda: count(log) or job.done())
            committed, busy = rows(log, "uid"), []
            wait_until(lambda: busy.extend(worker for worker, tasks in client.processing().items() if tasks) or busy)
            workers[client.scheduler_info()["workers"][busy[0]]["name"]].kill()
            result = job.result()
        assert (result.trials, len(set(rows(log))), result.failures) == (24, 24, {})
        assert set(committed) <= set(rows(log, "uid"))


@pytest.mark.full
def test_graphs_and_arithmetic_are_searched_on_the_workers(running, log):
    graph, feeds = network()
    result = tune(graph, log, trials=48, cluster=running[0], error_budget=0.02, calibration=[feeds, network()[1]])
    assert result.graph_trials and result.error <= 0.02 and rows(log, "uid", "decisions")


def self_signed_certificate(path):
    """One file with a key and its certificate, which is its own authority."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "test")]), datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), now - day, now + day)
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(secret + certificate.public_bytes(pem))
    return str(path)


@pytest.mark.full
def test_tls_takes_its_certificates_from_dasks_configuration(tmp_path, log):
    pem = self_signed_certificate(tmp_path / "cluster.pem")
    settings = {f"distributed.comm.tls.{name}": pem for name in ("ca-file", "client.cert", "client.key")}
    flags = ["--protocol", "tls", "--tls-ca-file", pem, "--tls-cert", pem, "--tls-key", pem]
    with ExitStack() as stack:
        with dask.config.set(settings):
            address, _ = stack.enter_context(dask_cluster(tmp_path, 1, *flags))
            assert address.startswith("tls://127.0.0.1:")
            assert tune(matmul(), log, trials=2, cluster=address).trials == 2
        with pytest.raises(TargetError, match="cannot connect"):
            tune(matmul(), log, trials=2, cluster=address)
