import json
import os
import signal
import socket
import sys
import threading
import time
import types
from pathlib import Path

import psutil
import pytest
from certificates import self_signed
from commands import ROOT, running, wait_for
from distributed import Client, LocalCluster

import dask_strata as ds
from dask_strata.graphs.run import current_client, on_cluster
from dask_strata.pipelines.clusters import connecting as clusters
from dask_strata.pipelines.clusters.profiles import Cpu, Cuda, Scheduler

pytestmark = pytest.mark.usefixtures("in_empty_folder")


@pytest.fixture
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(text):
    Path("cluster.yaml").write_text(text, "utf-8")


@pytest.mark.slow
def test_a_local_cluster_listens_on_loopback_only_and_closes_with_its_client(capsys):
    write("default: small\nprofiles:\n  small: {kind: cpu, n_workers: 1, dashboard_port: 0}")
    here = psutil.Process()
    before = {c.laddr for c in here.net_connections()}
    with ds.connect() as client:
        assert Client.current() is client
        assert client.dashboard_link in "".join(capsys.readouterr())
        workers = [psutil.Process(pid) for pid in client.run(lambda: psutil.Process().pid).values()]
        sockets = [c for p in [here, *workers] for c in p.net_connections()]
        listening = [c.laddr for c in sockets if c.status == "LISTEN" and c.laddr not in before]
        assert len(workers) == 1
        assert len(listening) >= 3
        assert {address.ip for address in listening} == {"127.0.0.1"}
        workers[0].send_signal(signal.SIGINT)
        time.sleep(0.3)
        assert client.submit(os.getpid).result() == workers[0].pid
    wait_for(lambda: not running(workers))


def test_an_interrupt_lets_the_cluster_start_and_then_closes_it(monkeypatch):
    def interrupt(*_):
        if not happened:
            happened.append("interrupted")
            raise KeyboardInterrupt

    def start(**_):
        main = threading.main_thread().ident
        wait_for(lambda: sys._current_frames()[main].f_back.f_code.co_name == "result")
        # A signal that comes just before a thread blocks does not wake it, so it is repeated.
        wait_for(lambda: happened or signal.pthread_kill(main, signal.SIGTERM))
        return types.SimpleNamespace(close=lambda: happened.append("closed"))

    happened = []
    monkeypatch.setattr(clusters, "LocalCluster", start)
    before = signal.signal(signal.SIGTERM, interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            ds.connect(profile="cpu")
    finally:
        signal.signal(signal.SIGTERM, before)
    assert happened == ["interrupted", "closed"]


def test_the_built_in_profiles_serve_only_in_place_of_the_default_file(monkeypatch):
    monkeypatch.setattr(clusters, "cuda_problem", lambda: "No GPU is visible.")
    assert clusters.find_profile("cluster.yaml", None)[0] == Cpu()
    with pytest.raises(FileNotFoundError, match=r"other\.yaml"):
        ds.connect("other.yaml")
    with pytest.raises(ds.StrataError, match=r"no profile 'big'.*'auto', 'cpu', 'cuda'"):
        ds.connect(profile="big")
    with pytest.raises(ds.StrataError, match="No GPU is visible"):
        ds.connect(profile="cuda")


def test_the_projects_own_file_has_every_kind():
    kinds = [
        clusters.find_profile(ROOT / "cluster.yaml", n)[0] for n in ("cpu", "cuda", "existing")
    ]
    assert [type(kind) for kind in kinds] == [Cpu, Cuda, Scheduler]


def test_auto_passes_the_cuda_settings_to_dask_cuda(monkeypatch):
    write("""profiles:
      cuda:
        CUDA_VISIBLE_DEVICES: [1, 3]
        device_memory_limit: 0.7
        rmm_pool_size: 20 GB
        rmm_allocator_external_lib_list: [cupy, torch]
        protocol: ucx
        enable_nvlink: yes
    """)

    class Started(Exception):
        pass

    def start(**arguments):
        raise Started(arguments)

    monkeypatch.setitem(sys.modules, "dask_cuda", types.SimpleNamespace(LocalCUDACluster=start))
    monkeypatch.setattr(clusters, "find_spec", lambda name: True)
    monkeypatch.setattr(clusters, "cuda_problem", lambda: None)
    with pytest.raises(Started) as caught:
        ds.connect()
    assert caught.value.args[0] == {
        "threads_per_worker": 4,
        "CUDA_VISIBLE_DEVICES": "1,3",
        "device_memory_limit": "0.7",
        "rmm_pool_size": "20 GB",
        "rmm_allocator_external_lib_list": ["cupy", "torch"],
        "protocol": "ucx",
        "enable_nvlink": True,
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:8787",
    }


@pytest.mark.parametrize(
    ("profile", "installed", "pooled"),
    [
        (Cuda(), True, True),
        (Cuda(), False, False),
        (Cuda(rmm_async=False), True, False),
        (Cuda(rmm_pool_size="1GB"), True, False),
        (Cuda(protocol="ucx"), True, False),
        (Cpu(), True, False),
    ],
)
def test_with_cudf_memory_is_pooled_unless_the_profile_chooses(
    monkeypatch, profile, installed, pooled
):
    monkeypatch.setattr(clusters, "find_spec", lambda name: installed)
    arguments = clusters.local_arguments(profile, Path())
    assert arguments.get("rmm_async", False) is pooled
    assert ("rmm_release_threshold" in arguments) is pooled


@pytest.mark.gpu
def test_the_cuda_profile_starts_workers_that_compute_on_their_gpu():
    from dask_strata.graphs.run import task_device

    pytest.importorskip("dask_cuda")
    with ds.connect(profile="cuda") as client:
        assert client.submit(task_device, "auto").result() == "cuda"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("profiles: {cpu: {nworkers: 2}}", r"profiles\.cpu: .*'nworkers'.*mean 'n_workers'"),
        ("profiles: {cpu: {n_workers: 0}}", r"profiles\.cpu\.n_workers should be greater"),
        ("profiles: {cpu: {n_workers: two}}", "n_workers should be a valid integer, not 'two'"),
        ("profiles: {cpu: {memory_limit: lots}}", "'lots' is not a size"),
        ("profiles: {cpu: {rmm_pool_size: 1GB}}", "no setting 'rmm_pool_size'"),
        ("profiles: {cuda: {rmm_async: true, rmm_managed_memory: true}}", "rmm_async excludes"),
        ("profiles: {big: {n_workers: 9}}", "big needs a kind"),
        ("profiles: {big: {kind: os.system}}", "one of .*, not 'os.system'"),
        ("profiles: {p: {address: a, scheduler_file: b}}", "either address or scheduler_file"),
        ("default: big", "default is 'big'"),
        ("default: cpu\ndefault: cuda", "line 2.*'default' is given twice"),
        ("profiles:\n\tcpu: {}", "line 2.*not tabs"),
        ("default:\u00a0cpu\nprofiles: {}", "Line 1 has a no-break space"),
        ("default: !!python/name:os.getcwd", "not valid YAML"),
        ("- cpu", "should be lines of"),
        pytest.param("[" * 1500, "nested too deeply", id="deep"),
        ("a: &a [*a, *a]", "more than 1,000,000 values"),
        ('profiles: {cpu: {local_directory: "a\\0"}}', "local_directory holds a NUL"),
        ("profiles: {p: {scheduler_file: !!binary YQA=}}", "scheduler_file holds a NUL"),
        ('profiles: {p: {scheduler_file: "\\ud800"}}', "surrogates not allowed"),
    ],
)
def test_a_bad_file_gets_one_message(text, message):
    write(text)
    with pytest.raises(ds.StrataError, match=message) as caught:
        ds.connect()
    assert isinstance(caught.value, ValueError)
    assert str(caught.value).startswith("cluster.yaml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_the_same(encoding):
    Path("c.yaml").write_bytes("profiles:\r\n  cpu:\r\n    n_workers: 3\r\n".encode(encoding))
    assert clusters.find_profile("c.yaml", "cpu")[0] == Cpu(n_workers=3)


def test_a_running_scheduler_is_joined_and_left_running(cluster):
    Path("etc").mkdir()
    Path("etc/s.json").write_text(json.dumps({"address": cluster.scheduler_address}))
    Path("etc/c.yaml").write_text("profiles: {p: {scheduler_file: s.json, wait_for_workers: 2}}")
    for arguments, profile in (("etc/c.yaml", "p"), (cluster.scheduler_address, None)):
        with ds.connect(arguments, profile=profile) as client:
            assert len(client.nthreads()) == 2
    client = ds.connect(cluster.scheduler_address)
    try:
        assert current_client() is client
        assert on_cluster()
    finally:
        client.close()
    assert not on_cluster()


def test_an_interrupted_wait_for_workers_leaves_no_client(cluster, monkeypatch):
    def interrupt(client, *_, **__):
        waiting.append(client)
        raise KeyboardInterrupt

    waiting = []
    monkeypatch.setattr(Client, "wait_for_workers", interrupt)
    with pytest.raises(KeyboardInterrupt):
        ds.connect(cluster.scheduler_address)
    assert waiting[0].status == "closed"
    assert not on_cluster()


def test_what_is_not_there_is_not_awaited_for_ever(cluster, monkeypatch):
    def patient(address, timeout, **options):
        # A busy machine may take longer to connect than we care to wait for a third worker.
        alive = address == cluster.scheduler_address
        return Client(address, timeout=120 if alive else timeout, **options)

    monkeypatch.setattr(clusters, "ProfileClient", patient)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        write(f"""profiles:
          deaf: {{address: "127.0.0.1:{ours.getsockname()[1]}", timeout: 0.3}}
          few: {{address: "{cluster.scheduler_address}", wait_for_workers: 3, timeout: 0.3}}
          lost: {{scheduler_file: s.json}}
        """)
        for profile, message in (("deaf", "Cannot reach"), ("few", "too few"), ("lost", "s.json")):
            with pytest.raises(ds.StrataError, match=message):
                ds.connect(profile=profile)


@pytest.mark.slow
def test_tls():
    security = self_signed(Path.cwd())
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tls"}
    with LocalCluster(n_workers=0, security=security, **settings) as secure:
        address, tls = secure.scheduler_address, "{ca_file: cert.pem, cert: cert.pem, key: key.pem}"
        write(f"""profiles:
          good: {{address: "{address}", tls: {tls}, wait_for_workers: 0}}
          clear: {{address: "{address.replace("tls:", "tcp:")}", tls: {tls}}}
        """)
        with ds.connect(profile="good") as client:
            assert client.scheduler_info()["address"].startswith("tls://")
        with pytest.raises(ValueError, match="not encrypted"):
            ds.connect(profile="clear")
        with pytest.raises(ValueError, match="needs a profile with tls"):
            ds.connect(address)


@pytest.mark.slow
def test_a_scheduler_that_never_answers_is_given_up(monkeypatch):
    monkeypatch.setattr(clusters, "ANSWER_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        write(
            f'profiles: {{frozen: {{address: "127.0.0.1:{frozen.getsockname()[1]}", timeout: 1}}}}'
        )
        with pytest.raises(ds.StrataError, match="did not answer within"):
            ds.connect(profile="frozen")
        # Its client is still trying, and must not be given the work that follows.
        assert current_client() is None
        assert not on_cluster()
