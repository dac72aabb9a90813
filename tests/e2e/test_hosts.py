"""Several machines, with TLS, tokens and S3."""

import os
import subprocess
import sys

import pytest
from support.cluster import Cluster, members, probe, until
from support.elastic import assert_undisturbed, elastic, pids
from support.network import HUB, Network, make_certificate

KEYS = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "tester-secret"}


class Site(Cluster):
    """A coordinator and MinIO on the hub, where the CLI runs too."""

    def __init__(self, folder, network):
        self.certificate, key = make_certificate(folder, "server", HUB)
        (folder / "admin").write_text("the-admins-token")
        (folder / "s3/bucket").mkdir(parents=True)
        super().__init__(
            folder,
            BALLAST_SERVER=f"{HUB}:7460",
            BALLAST_TOKEN_FILE=str(folder / "admin"),
            BALLAST_CA_FILE=str(self.certificate),
            AWS_ENDPOINT_URL=f"http://{HUB}:9000",
            AWS_REGION="us-east-1",
            AWS_EC2_METADATA_DISABLED="true",
            **KEYS,
        )
        self.network, self.wrapper = network, network.on("hub")
        self.start(
            [
                "minio",
                "server",
                "--quiet",
                "--address",
                f"{HUB}:9000",
                "--certs-dir",
                "certs",
                "s3",
            ],
            MINIO_ROOT_USER=KEYS["AWS_ACCESS_KEY_ID"],
            MINIO_ROOT_PASSWORD=KEYS["AWS_SECRET_ACCESS_KEY"],
            MINIO_UPDATE="off",
            MINIO_BROWSER="off",
        )
        words = ["--state", "state", "--token-file", "admin", "--listen", "0.0.0.0:7460"]
        words += ["--tls-cert", self.certificate, "--tls-key", key, "--store", "s3://bucket/jobs"]
        self.start(
            ["ballast-server", *words, "--http-listen", "0.0.0.0:7461", "--heartbeat-timeout", "4"]
        )
        doctor = ["doctor", "--store", "s3://bucket/jobs"]
        until(lambda: self.cli(*doctor, status=None).returncode == 0, "the coordinator and MinIO")
        (folder / "agent").write_text(self.new_token("nodes", "--role", "agent"))
        self.info = {"address": f"{HUB}:7460", "token_file": folder / "agent"}

    def start(self, command, **environment):
        env = self.env | environment
        self.agents.append(subprocess.Popen([*self.wrapper, *command], env=env, cwd=self.folder))

    def add_host(self, name, **environment):
        address = self.network.add(name)
        agent = self.add_node(name, "--cpu-slots", 1, wrapper=self.network.on(name), **environment)
        assert self.nodes()[name]["address"] == address
        return agent

    def run(self, *command, **environment):
        env, words = self.env | environment, [*self.wrapper, *command]
        return subprocess.run(words, env=env, capture_output=True, text=True, timeout=60)


@pytest.fixture
def site(tmp_path):
    network = Network()
    made = Site(tmp_path, network)
    yield made
    made.close()
    network.close()


def test_a_job_trains_through_a_partition_a_lost_node_and_a_new_one(site, faults):
    agents = {name: site.add_host(name) for name in "abc"}
    user = site.using(site.new_token("ana"))
    spec = elastic(faults.option, checkpoint={"every_steps": 20}, spec={"max_restarts": 0})
    spec["command"] = [
        "sh",
        "-c",
        'echo "at $BALLAST_NODE_ADDRESS"; exec "$@"',
        "-",
        *spec["command"],
    ]
    job = user.submit(spec)
    first = user.await_training(job, 3)

    site.network.cut_off("a")
    assert {worker["node"] for worker in members(user.await_training(job, 2))} == {"b", "c"}
    assert site.nodes()["a"]["state"] == "NODE_STATE_LOST"
    site.network.join("a")
    user.await_training(job, 3)

    site.network.cut_off("b")
    agents["b"].kill()
    user.await_training(job, 2)
    site.add_host("d")
    last = user.await_training(job, 3)
    assert {worker["node"] for worker in members(last)} == {"a", "c", "d"}
    assert len(pids(first).items() & pids(last).items()) == 1
    assert len(user.events(job, "WORKER_LOST")) == 2

    assert_undisturbed(user, job)
    uri = user.status(job)["latest_checkpoint"]["uri"]
    assert uri.startswith("s3://bucket/jobs/")
    user.cli("checkpoint", "verify", uri)
    logs = user.cli("logs", job).stdout
    assert all(f"at {node['address']}" in logs for node in site.nodes().values())


def test_only_a_client_that_trusts_the_certificate_gets_in(site):
    python = [sys.executable, "-c", "import ballast; print(len(ballast.Client().list()))"]
    assert site.run(*python).stdout == "0\n"
    other, _ = make_certificate(site.folder, "other", HUB)
    for setting, cause in [
        ({"BALLAST_CA_FILE": str(other)}, "over TLS"),
        ({"BALLAST_CA_FILE": ""}, "over TLS"),
        ({"BALLAST_CA_FILE": "missing.crt"}, "missing.crt"),
        ({"BALLAST_SERVER": "127.0.0.1:7460"}, "over TLS"),
        ({"BALLAST_INSECURE_NO_TLS": "1"}, "cannot reach"),
        ({"BALLAST_TOKEN_FILE": "missing.token"}, "missing.token"),
    ]:
        assert cause in site.run("ballast", "list", **setting).stderr
        assert site.run(*python, **setting).returncode == 1
    link = site.cli("dashboard").stdout
    assert link.startswith(f"https://{HUB}:7461/#token=")
    fetch = (
        "import ssl, sys, urllib.request as u;"
        "context = ssl.create_default_context(cafile=sys.argv[1]);"
        f"print(u.urlopen('https://{HUB}:7461/healthz', context=context).status)"
    )
    assert site.run(sys.executable, "-c", fetch, site.certificate, no_proxy="*").stdout == "200\n"

    # A revoked agent stops, and says why.
    agent = site.add_host("a")
    site.cli("token", "revoke", "nodes")
    assert agent.wait(timeout=60) == 1
    assert "revoked" in (site.folder / "a.log").read_text()


def test_the_network_is_not_listened_to_in_the_clear_unless_asked(site):
    words = ["--state", site.folder / "plain", "--token-file", site.folder / "admin"]
    for flag in ("--listen", "--http-listen"):
        refused = site.run("ballast-server", *words, flag, "0.0.0.0:7500")
        assert (refused.returncode, "without TLS" in refused.stderr) == (1, True)
    site.start(["ballast-server", *words, "--listen", "0.0.0.0:7500", "--insecure-no-tls"])
    plain = {"BALLAST_SERVER": f"{HUB}:7500", "BALLAST_INSECURE_NO_TLS": "1"}
    until(lambda: site.run("ballast", "list", **plain).returncode == 0, "the plain coordinator")


def test_a_store_that_a_node_cannot_see_is_found_before_the_first_step(site, faults):
    store = site.folder / "store"
    store.mkdir()
    site.add_host("a")
    job = site.submit(elastic(faults.option, checkpoint={"store": str(store)}))
    site.await_training(job, 1)
    # This node has a folder of its own in that place, and the wrong key for S3.
    site.network.add("b")
    mount = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', store]
    wrapper = [*site.network.on("b"), *mount]
    site.add_node("b", "--cpu-slots", 1, wrapper=wrapper, AWS_SECRET_ACCESS_KEY="wrong")
    warning = site.await_event(job, "training goes on without it")
    assert f"node b does not see what node a wrote to {store}{os.sep}{job}" in warning
    site.cli("cancel", job)

    failed = site.fail(probe(workers=2, checkpoint={"store": str(store)}))
    assert (failed["step"], "does not see what node" in failed["message"]) == (0, True)
    failed = site.fail(probe(workers=2, spec={"max_restarts": 0}))
    assert (failed["step"], "node b cannot use the store s3:" in failed["message"]) == (0, True)
