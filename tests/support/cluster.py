"""Machines on one switch, each a network namespace. Nothing of it can be reached from outside."""

import json
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.roles import BIN, Role, require, running

PATH = f"{BIN}:/usr/sbin:/usr/bin:/sbin:/bin"
TOKEN = "0123456789abcdef-for-tests"


class Cluster:
    def __init__(self, folder):
        self.folder, self.roles, self._holders, self._nodes = folder, [], [], {}
        trial = "unshare --map-root-user --net ip link add sw type bridge && command -v curl"
        require(
            subprocess.run(trial, shell=True, env={"PATH": PATH}, capture_output=True).returncode == 0,
            "user namespaces, ip and curl",
        )
        self._switch = self._hold(["unshare", "--map-root-user", "--mount", "--net"])
        (hosts := folder / "hosts").write_text("127.0.0.1 localhost\n")
        self._shell(self._switch, f"mount --bind {hosts} /etc/hosts; ip link add sw type bridge; ip link set sw up")

    def add(self, name):
        node, number = self._hold([*_enter(self._switch), "unshare", "--mount", "--net", "--uts"]), len(self._nodes) + 1
        link = f"ip link add v{number} type veth peer name eth0 netns {node}; ip link set v{number} master sw up"
        self._shell(self._switch, link)
        self._nodes[name] = node
        self.run(name, f"ip link set lo up; ip addr add 10.9.0.{number}/24 dev eth0; ip link set eth0 up")
        self.run(name, f"hostname {name}")
        with open(self.folder / "hosts", "a") as hosts:
            hosts.write(f"10.9.0.{number} {name}\n")

    def start(self, name, script, folder=None, **variables):
        """It sees the token."""
        variables = {"PATH": PATH, "GRPO_TOKEN": TOKEN} | {name: str(each) for name, each in variables.items()}
        _, *enter = _enter(self._nodes[name], "--uts")
        script = f"cd {folder or self.folder}\n{script}"
        self.roles.append(
            Role(self.folder / "logs", shutil.which("nsenter"), *enter, "bash", "-c", script, env=variables)
        )
        return self.roles[-1]

    def run(self, name, script, given=None):
        return self._shell(self._nodes[name], script, given, "--uts")

    def call(self, name, url, body=None, method=None, credentials=f'header = "Authorization: Bearer {TOKEN}"'):
        """The status and the body. `credentials` is a line of curl's config."""
        config = [f'url = "{url}"', credentials, 'header = "Content-Type: application/json"']
        config += [f"data = {json.dumps(json.dumps(body))}"] if body is not None else []
        config += [f"request = {method}"] if method else []
        reply = self.run(name, "curl -s --noproxy '*' -m 60 -w '%{http_code}' -K - || true", "\n".join(config))
        return int(reply[-3:]), reply[:-3]

    def processes(self):
        """All that run on its machines, however they were started."""
        networks, found = {Path(f"/proc/{pid}/ns/net").readlink() for pid in self._nodes.values()}, []
        for process in psutil.process_iter():
            with suppress(OSError):
                if (
                    Path(f"/proc/{process.pid}/ns/net").readlink() in networks
                    and process.pid not in self._nodes.values()
                ):
                    found.append(process)
        return running(found)

    def close(self):
        for role in self.roles:
            role.stop()
        for process in (*self.processes(), *self._holders):
            with suppress(psutil.Error):
                process.kill()
        for holder in self._holders:
            holder.wait()

    def _hold(self, command):
        self._holders.append(holder := subprocess.Popen([*command, "sleep", "3600"]))
        while psutil.Process(holder.pid).name() != "sleep":
            assert holder.poll() is None
            time.sleep(0.01)
        return holder.pid

    def _shell(self, pid, script, given=None, *more):
        command = [*_enter(pid, *more), "bash", "-ec", script]
        done = subprocess.run(command, input=given, capture_output=True, text=True, env={"PATH": PATH})
        assert done.returncode == 0, done.stderr
        return done.stdout


def _enter(pid, *more):
    return ["nsenter", f"--target={pid}", "--user", "--mount", "--net", "--preserve-credentials", *more]
