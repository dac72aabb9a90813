"""`ballast launch` on hosts in network namespaces, which are given no address and no name."""

import pytest
from support.cluster import is_alive, members, until
from support.elastic import pids
from support.launch import Run, exits, kill_node, slow_job, takeovers
from support.network import Network


class Hosts(Run):
    def __init__(self, folder, faults):
        super().__init__(folder, timeout=6)
        self.network, self.nodes = Network(), {}
        self.file = self.write(slow_job(faults, steps=3000, spec={"max_restarts": 0}))
        for name in "abc":
            self.network.add(name)

    def start(self, name):
        named = ["unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', name]
        self.nodes[name] = self.launch(self.file, wrapper=[*self.network.on(name), *named])

    def start_all(self):
        """The first is the coordinator."""
        for names in ("a", "ab", "abc"):
            self.start(names[-1])
            status = self.await_nodes(*names)
        return status

    def end(self, faults):
        faults.clear()
        for node in self.nodes.values():
            exits(node, 0)
        self.assert_undisturbed()


@pytest.fixture
def hosts(tmp_path, faults):
    made = Hosts(tmp_path, faults)
    yield made
    made.close()
    made.network.close()


def test_it_survives_the_loss_of_each_node_in_turn(hosts, faults):
    before = hosts.start_all()
    for name in "abc":
        hosts.network.cut_off(name)
        kill_node(hosts.nodes[name])
        left = hosts.await_nodes(*"abc".replace(name, ""))
        assert pids(left).items() < pids(before).items()
        hosts.network.join(name)
        hosts.start(name)
        before = hosts.await_nodes(*"abc")
    assert sum(map(takeovers, hosts.agents)) >= 3
    assert hosts.events(hosts.job, "RESTORE") == []
    hosts.end(faults)


def test_the_larger_side_of_a_cut_goes_on_and_the_other_joins_again(hosts, faults):
    before = hosts.start_all()
    # It still sees the directory, as when storage has a network of its own.
    hosts.network.cut_off("a")
    hosts.await_nodes("b", "c")
    assert "most nodes cannot reach a" in hosts.nodes["b"].log() + hosts.nodes["c"].log()
    assert "a is no longer the coordinator" in hosts.nodes["a"].log()
    (own,) = (worker["pid"] for worker in members(before) if worker["node"] == "a")
    until(lambda: not is_alive(own), "the worker that was cut off to end")
    until(lambda: "a cannot reach the coordinator" in hosts.nodes["a"].log(), "its warning")
    hosts.network.join("a")
    hosts.await_nodes(*"abc")

    # A smaller side waits, and takes nothing over.
    hosts.network.cut_off("a")
    hosts.await_nodes("b", "c")
    hosts.network.join("a")
    hosts.await_nodes(*"abc")
    assert takeovers(hosts.nodes["a"]) == 1
    hosts.end(faults)
