"""Hosts in network namespaces of their own, on a bridge in one more."""

import os
import subprocess

import pytest

HUB = "10.77.0.1"


def ip(*words):
    subprocess.run(["ip", *words], check=True)


def make_certificate(folder, name, *addresses):
    """Writes NAME.crt, which signs itself, and NAME.key."""
    names = ",".join(f"IP:{address}" for address in addresses)
    words = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-days", "2"]
    words += ["-subj", f"/CN={name}", "-addext", f"subjectAltName={names}"]
    files = [folder / f"{name}.crt", folder / f"{name}.key"]
    command = ["openssl", "req", "-x509", *words, "-out", files[0], "-keyout", files[1]]
    subprocess.run(command, check=True, capture_output=True)
    return files


class Network:
    def __init__(self):
        self.hosts = []
        try:
            self.add_namespace("hub")
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("network namespaces cannot be made here")
        self.at_hub("link", "add", "bridge", "type", "bridge")
        self.at_hub("address", "add", f"{HUB}/24", "dev", "bridge")
        self.at_hub("link", "set", "dev", "bridge", "up")

    @staticmethod
    def namespace(host):
        return f"ballast-{os.getpid()}-{host}"

    def on(self, host):
        """The words that run a command there."""
        return ["ip", "netns", "exec", self.namespace(host)]

    def at_hub(self, *words):
        ip("-n", self.namespace("hub"), *words)

    def add_namespace(self, host):
        ip("netns", "add", self.namespace(host))
        self.hosts.append(host)
        ip("-n", self.namespace(host), "link", "set", "lo", "up")

    def add(self, host):
        """Returns its address."""
        self.add_namespace(host)
        space, address = self.namespace(host), f"10.77.0.{len(self.hosts)}"
        self.at_hub("link", "add", f"to-{host}", "type", "veth", "peer", "eth0", "netns", space)
        self.at_hub("link", "set", f"to-{host}", "up")
        ip("-n", space, "address", "add", f"{address}/24", "dev", "eth0")
        ip("-n", space, "link", "set", "eth0", "up")
        self.join(host)
        return address

    def join(self, host):
        self.at_hub("link", "set", f"to-{host}", "master", "bridge")

    def limit(self, host, megabits):
        """Each way. The queue is long, so that no packet is dropped and sent again."""
        bucket = ["root", "tbf", "rate", f"{megabits}mbit", "burst", "128kb", "limit", "64mb"]
        for space, device in ((host, "eth0"), ("hub", f"to-{host}")):
            command = ["tc", "-n", self.namespace(space), "qdisc", "add", "dev", device, *bucket]
            subprocess.run(command, check=True)

    def cut_off(self, host):
        """Its packets vanish, and nobody is told."""
        self.at_hub("link", "set", f"to-{host}", "nomaster")

    def close(self):
        for host in self.hosts:
            ip("netns", "delete", self.namespace(host))
