"""Driving the cluster of two_nodes.sh from outside it."""

import os
import re
import select
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from tests.jobs import Outcome, command

LAUNCHERS = Path(__file__).parents[2] / "launchers"
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin"
PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "sshd", "ssh", "pdsh", "mpirun.openmpi")
PROGRAMS += ("ip", "unshare", "nsenter", "script")
ISOLATED = ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]


def missing_for_cluster():
    if absent := [program for program in PROGRAMS if not shutil.which(program, path=PATH)]:
        return ", ".join(absent)
    if os.geteuid() or subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        return "root, and the right to make namespaces"
    return None


def eventually(condition, seconds=120, explain=str):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.1)
    return value


class Cluster:
    def __init__(self, folder):
        self.folder, self.home, self.disk = folder, folder / "home", folder / "disk"
        self.environment = {"PATH": PATH, "HOME": str(self.home), "SLURM_CONF": str(folder / "slurm.conf")}
        self.environment["OMP_NUM_THREADS"] = "1"
        script = [*ISOLATED, "bash", Path(__file__).with_name("two_nodes.sh"), folder]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(script, env=self.environment, text=True, **pipes)

    def wait_until_ready(self):
        assert select.select([self.process.stdout], [], [], 120)[0] and self.process.stdout.readline() == "ready\n"
        first = Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children").read_text().strip()
        self.enter = ["nsenter", f"--target={first}", "--net", "--mount", "--uts", "--pid"]
        # For `megabpdec slurm --submit`, which runs outside.
        inside = ["env", "-i", *(f"{name}={value}" for name, value in self.environment.items()), *self.enter, "sbatch"]
        (self.folder / "bin").mkdir()
        (self.folder / "bin/sbatch").write_text(f'#!/bin/sh\nexec {shlex.join(inside)} "$@"\n')
        (self.folder / "bin/sbatch").chmod(0o755)

    def stop(self):
        try:
            self.process.communicate(timeout=30)
        finally:
            self.process.kill()

    def run(self, *arguments, typed=None, **variables):
        """On n1, in a terminal if anything is `typed`. A variable given as None is unset."""
        variables = {name: str(value) for name, value in (self.environment | variables).items() if value is not None}
        if typed:
            arguments = ["script", "--quiet", "--return", "--command", shlex.join(map(str, arguments)), os.devnull]
        program = [*self.enter, "env", f"--chdir={self.folder}", *map(str, arguments)]
        with ExitStack() as opened:
            stdin = subprocess.DEVNULL
            if typed:
                stdin, keyboard = os.pipe()  # kept open, or its end would be typed as Ctrl-D
                opened.callback(os.close, stdin)
                opened.callback(os.close, keyboard)
                os.write(keyboard, f"{typed}; exit\n".encode())
            done = subprocess.run(program, env=variables, stdin=stdin, capture_output=True, text=True, timeout=600)
        return Outcome([done.returncode], done.stdout, done.stderr)

    @contextmanager
    def ranks_paused(self):
        ranks = [p for p in psutil.Process(self.process.pid).children(recursive=True) if p.name().startswith("python")]
        for rank in ranks:
            rank.suspend()
        yield
        for rank in ranks:
            rank.resume()

    def slurm_command(self, *arguments, **options):
        return command("slurm", *arguments, environment={"PATH": f"{self.folder / 'bin'}:{PATH}"}, **options)

    def submit(self, *arguments, **options):
        facts = self.slurm_command(*arguments, "--submit", "--json", **options).json()
        return Job(self, facts["job"], Path(facts["log"]))


class Job:
    def __init__(self, cluster, number, log):
        self.cluster, self.number, self.log_file = cluster, number, log

    @property
    def log(self):
        return self.log_file.read_text() if self.log_file.exists() else ""

    def show(self, field):
        """One value for each job of a chain."""
        described = self.cluster.run("scontrol", "show", "job", self.number).check().stdout
        return re.findall(rf"\b{field}=(\S*)", described)

    def wait_for(self, condition, seconds=120):
        return eventually(condition, seconds, explain=lambda: self.log)

    def signal(self, *options):
        self.cluster.run("scancel", *options, self.number).check()

    def finish(self, seconds=120, pause=0.1):
        """Waits for its final states, and spares it the two minutes for which SLURM holds a requeued job."""

        def ended():
            queue = self.cluster.run("squeue", "--noheader", "--jobs", self.number, "--format=%T %r").check().stdout
            if "PENDING BeginTime" in queue:
                time.sleep(1.5)  # a node refuses a job in the second in which it has ended it
                self.cluster.run("scontrol", "update", f"JobId={self.number}", "StartTime=now")
            time.sleep(pause)
            return not queue

        self.wait_for(ended, seconds)
        return self.show("JobState")
