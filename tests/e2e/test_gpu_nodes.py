"""Discovery, placement and failing GPUs, against a stand-in NVML."""

import subprocess
from pathlib import Path

import pytest
from support.cluster import digest, members, probe, until
from support.gpus import Machine, on_gpus


@pytest.fixture
def empty(new_cluster):
    return new_cluster().up(0)


def slots(cluster, node):
    return [slot["id"] for slot in cluster.nodes()[node]["slots"]]


def test_gpus_are_found_by_uuid_with_their_memory(empty, tmp_path):
    machine = Machine(tmp_path / "m", ["Model A"] * 4)
    machine.write("3.mig")
    del empty.env["CUDA_VISIBLE_DEVICES"], machine.env["CUDA_VISIBLE_DEVICES"]
    empty.add_node("a", **machine.env)
    assert slots(empty, "a") == ["GPU-fake-0", "GPU-fake-1", "GPU-fake-2"]
    assert empty.nodes()["a"]["labels"] == {"gpu_model": "Model A"}
    assert "2.0 GiB of 16.0 GiB" in empty.cli("nodes").stdout

    empty.add_node("b", **machine.env, CUDA_VISIBLE_DEVICES="2, GPU-fake-0")
    assert slots(empty, "b") == ["GPU-fake-2", "GPU-fake-0"]


def refusal(cluster, folder, **environment):
    """What an agent says as it fails to start. None unsets a variable."""
    words = ["--server", cluster.info["address"], "--token-file", cluster.info["token_file"]]
    env = {name: value for name, value in (cluster.env | environment).items() if value is not None}
    command = ["ballast-agent", *words, "--state", folder / "state"]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=10)
    assert result.returncode == 1
    return result.stderr


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"CUDA_VISIBLE_DEVICES": "0,7"}, '"7"'),
        ({"FAKE_NVML": "/nowhere"}, "version mismatch"),
        ({"BALLAST_MIN_GPUS": "2"}, "--min-gpus is 2, and the agent can use 1 GPU"),
        ({"NVIDIA_VISIBLE_DEVICES": "GPU-a,GPU-b"}, "names 2 GPUs, and the driver shows 1"),
    ],
)
def test_an_agent_that_cannot_find_its_gpus_says_so(empty, tmp_path, given, cause):
    machine = Machine(tmp_path / "m", ["Model A"])
    assert cause in refusal(empty, tmp_path, **machine.env | given)


@pytest.mark.skipif(Path("/proc/driver/nvidia").exists(), reason="this machine has a driver")
@pytest.mark.parametrize(
    "variable", ["BALLAST_MIN_GPUS", "NVIDIA_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"]
)
def test_an_agent_that_is_given_a_gpu_and_finds_no_driver_says_so(empty, tmp_path, variable):
    said = refusal(empty, tmp_path, **{"CUDA_VISIBLE_DEVICES": None} | {variable: "1"})
    assert "libnvidia-ml.so.1" in said
    assert "LD_LIBRARY_PATH" in said


def test_settings_that_name_no_gpu_ask_for_none(empty):
    # NVIDIA's base images say "all", wherever they run.
    empty.add_node("a", "--cpu-slots", 1, NVIDIA_VISIBLE_DEVICES="all", CUDA_VISIBLE_DEVICES="-1")
    assert slots(empty, "a") == ["cpu0"]


def test_device_gpu_on_a_cluster_without_one_says_so(cluster):
    job = cluster.submit(probe(spec={"device": "gpu"}))
    cluster.await_job(job, lambda s: "no ready node has a GPU" in s["message"], "the reason")


def test_a_workers_own_gpu_is_first_and_a_stray_context_is_reported(empty, tmp_path, faults):
    machine = Machine(tmp_path / "m", ["Model A"] * 3)
    empty.add_node("a", "--cpu-slots", 4, **machine.env)
    spec = on_gpus(tmp_path / "l", faults.option, workers=3, steps=9999, spec={"device": "auto"})
    job = empty.submit(spec)
    empty.await_training(job, 3)
    workers = empty.await_job(
        job, lambda s: all(w["memory_bytes"] for w in s["workers"]), "memory"
    )["workers"]
    for worker in workers:
        pairs = Path(f"/proc/{worker['pid']}/environ").read_text().split("\0")
        visible = dict(p.split("=", 1) for p in pairs if p)["CUDA_VISIBLE_DEVICES"].split(",")
        assert visible[0] == worker["slot"]
        assert sorted(visible) == slots(empty, "a")[:3]
        assert 0 < worker["memory_bytes"] <= worker["peak_memory_bytes"] < 1 << 20

    # More than one call's worth, with each worker on its own GPU and rank 2 on GPU 0 as well.
    for index, worker in enumerate(workers):
        machine.write(f"{index}.pids", worker["pid"])
    machine.write("0.pids", "0 " * 20 + f"{workers[0]['pid']} {workers[2]['pid']}")
    assert empty.await_event(job, "not its own GPU").startswith(
        "rank 2 on a holds memory on GPU-fake-0"
    )
    assert len([event for event in empty.events(job) if "not its own GPU" in event]) == 1


def test_a_lost_gpu_or_a_fatal_xid_withdraws_the_slot_and_costs_no_restart(empty, tmp_path, faults):
    machine = Machine(tmp_path / "m", ["Model A"] * 4)
    empty.add_node("a", **machine.env)

    def spec(*options, steps=10**9):
        fields = {"workers": {"min": 1, "max": 4}, "steps": steps, "spec": {"max_restarts": 0}}
        return on_gpus(tmp_path / f"l{len(options)}", *options, **fields)

    job = empty.submit(spec(faults.option))
    empty.await_training(job, 4)
    machine.write("xid", "3 31")  # The program's fault, not the GPU's.
    machine.write("0.lost")
    empty.await_training(job, 3)
    assert not (machine.folder / "xid").exists()
    machine.write("xid", "2 79")
    left = members(empty.await_training(job, 2))
    assert [worker["slot"] for worker in left] == ["GPU-fake-1", "GPU-fake-3"]
    faults_shown = [slot["fault"] for slot in empty.nodes()["a"]["slots"]]
    assert faults_shown == ["the GPU is lost", "", "Xid 79", ""]
    paused = empty.json("pause", job)
    empty.add_node("b", **Machine(tmp_path / "b", ["Model A"]).env)
    assert digest(paused) == digest(empty.train(spec(steps=paused["step"])))


def test_selectors_and_gpu_models(empty, tmp_path, faults):
    empty.add_node("a", "--label", "rack=1", **Machine(tmp_path / "a", ["Model A"] * 2).env)
    empty.add_node("b", "--label", "rack=2", **Machine(tmp_path / "b", ["Model B"] * 2).env)

    def nodes_used(workers, **spec):
        fields = {"workers": {"min": 1, "max": 4}, "steps": 9999, "spec": spec}
        job = empty.submit(on_gpus(tmp_path / "l", faults.option, **fields))
        used = {worker["node"] for worker in empty.await_training(job, workers)["workers"]}
        empty.cli("pause", job)
        return job, used

    assert nodes_used(4, mix_gpu_models=True)[1] == {"a", "b"}
    assert nodes_used(2, node_selector={"rack": "2"})[1] == {"b"}
    assert nodes_used(2, node_selector={"gpu_model": "Model B"})[1] == {"b"}
    job, used = nodes_used(2)
    assert used == {"a"}
    empty.cli("drain", "a")
    empty.cli("resume", job)
    empty.await_job(job, lambda s: "kind of slot (Model A)" in s["message"], "the reason")


def worker_environment(cluster, **spec):
    """What a worker is started with. `env` succeeds only as a plain script."""
    job = cluster.submit({"command": ["env"], "max_restarts": 0} | spec)
    cluster.cli("wait", job, status=0 if "launch" in spec else 1)
    with cluster.client() as client:
        return dict(line.text.partition("=")[::2] for line in client.logs(job))


def test_a_worker_starts_with_the_variables_that_its_libraries_read(empty, tmp_path):
    empty.add_node("a", "--cpu-slots", 1, **Machine(tmp_path / "m", ["Model A"]).env)
    own = {"TORCH_NCCL_BLOCKING_WAIT": "0", "CUBLAS_WORKSPACE_CONFIG": ":16:8"}
    gpu = worker_environment(empty, device="gpu", env=own)
    assert gpu["TORCH_NCCL_BLOCKING_WAIT"] == gpu["FLASH_ATTENTION_DETERMINISTIC"] == "1"
    assert gpu["CUBLAS_WORKSPACE_CONFIG"] == ":16:8"
    cpu = worker_environment(empty, device="cpu")
    assert cpu["THP_MEM_ALLOC_ENABLE"] == "1"
    script = worker_environment(empty, device="gpu", launch="torchrun")
    assert "TORCH_NCCL_BLOCKING_WAIT" not in cpu | script


@pytest.mark.parametrize(
    ("flags", "chosen"),
    [
        (["--address", "127.0.0.1"], "lo"),
        # As behind NAT. The job sends nothing.
        (["--address", "192.0.2.7"], None),
        # The route to a coordinator on this machine says nothing of where other nodes are.
        ([], None),
    ],
)
def test_collectives_use_the_interface_that_has_the_agents_address(empty, tmp_path, flags, chosen):
    empty.add_node("a", *flags, **Machine(tmp_path / "m", ["Model A"]).env)
    script = worker_environment(empty, launch="torchrun")
    assert script.get("GLOO_SOCKET_IFNAME") == chosen
    for each in (script, worker_environment(empty)):
        assert each.get("NCCL_SOCKET_IFNAME") == (chosen and f"={chosen}")


def test_the_users_own_interface_stays(empty, tmp_path):
    empty.add_node("a", "--address", "127.0.0.1", **Machine(tmp_path / "m", ["Model A"]).env)
    own = {"NCCL_SOCKET_IFNAME": "ib", "GLOO_SOCKET_IFNAME": "ib0"}
    assert own.items() < worker_environment(empty, launch="torchrun", env=own).items()
    (tmp_path / ".nccl.conf").write_text("NCCL_DEBUG=WARN\nNCCL_SOCKET_IFNAME=ib\n")
    assert "NCCL_SOCKET_IFNAME" not in worker_environment(empty, env={"HOME": str(tmp_path)})


@pytest.mark.parametrize("lost", [0, 3], ids=["its own", "one that it was not given"])
def test_a_node_with_a_lost_gpu_gets_no_new_gpu_workers(empty, tmp_path, lost):
    machine = Machine(tmp_path / "m", ["Model A"] * 4)
    empty.add_node("a", "--cpu-slots", 1, **machine.env | {"CUDA_VISIBLE_DEVICES": "1,0,2"})
    script = {"launch": "torchrun", "device": "gpu", "command": ["sleep", "1000"]}
    old = empty.submit(script)
    (worker,) = members(empty.await_job(old, members, "the script"))
    machine.write(f"{lost}.lost")
    until(lambda: "NCCL cannot start" in empty.cli("nodes").stdout, "the node's fault", timeout=10)

    new = empty.submit(script)
    reason = f"NCCL cannot start on a: GPU {lost} is lost"
    empty.await_job(new, lambda s: reason in s["message"], "the reason")
    empty.train(script | {"device": "cpu", "command": ["true"]})
    assert [each["id"] for each in members(empty.status(old))] == [worker["id"]]
    (machine.folder / f"{lost}.lost").unlink()
    empty.await_job(new, members, "the node to recover")
