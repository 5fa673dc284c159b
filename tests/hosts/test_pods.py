"""The Kubernetes example with no Kubernetes and no Docker.

Each host stands for a pod. It gets the name, user, variables and command that the manifest and the
Dockerfile would give it, and the files that the Dockerfile copies.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import tomllib
from pathlib import Path

from .lab import LAB, NAME, SECRET, Cluster, after

ROOT = LAB.parents[1]
EXAMPLE = ROOT / "examples/cluster"
DOCKERFILE = (EXAMPLE / "Dockerfile").read_text()
INDEX = "metadata.annotations['batch.kubernetes.io/job-completion-index']"


def instructions(name):
    return re.findall(rf"^{name} (.*)", DOCKERFILE, re.MULTILINE)


class Pods(Cluster):
    def setUp(self):
        convert = "import json, sys, yaml; json.dump([*yaml.safe_load_all(sys.stdin)], sys.stdout)"
        with (EXAMPLE / "mnist.yaml").open() as manifest:
            read = subprocess.run(
                ["/usr/bin/python3", "-c", convert], stdin=manifest, capture_output=True, text=True
            )
        if "No module named 'yaml'" in read.stderr:
            self.skipTest("needs Debian's python3-yaml")
        self.service, self.claim, self.job = json.loads(read.stdout)
        self.pod = self.job["spec"]["template"]["spec"]
        (self.container,) = self.pod["containers"]
        self.up(self.job["spec"]["parallelism"])
        self.home.chmod(0o755)
        self.lay_out_files()

    def lay_out_files(self):
        """The image's paths, and the volume's, are made under `home`."""
        for copy in instructions("COPY")[1:]:
            *sources, directory = copy.removeprefix("--from=build ").split()
            (self.home / directory[1:]).mkdir(parents=True, exist_ok=True)
            for source in sources:
                built = source.replace("/src/target/release", str(Path(os.environ["HALAY"]).parent))
                shutil.copy(ROOT / built, self.home / directory[1:])
        # Where Debian's package puts them.
        data = re.search(r"package_path=(.*)", (ROOT / "scripts/fetch-mnist").read_text())[1]
        shutil.copytree(os.environ["MNIST_DATA"], self.home / data)
        for mount in self.container["volumeMounts"]:
            volume = self.home / mount["mountPath"][1:]
            volume.mkdir()
            os.chown(volume, 0, self.pod["securityContext"]["fsGroup"])
            volume.chmod(0o2775)

    def start_container(self, index, command, **variables):
        user, group = instructions("USER")[0].split(":")
        box = ["unshare", "--pid", "--kill-child"]
        login = ["setpriv", "--reuid", user, "--regid", group, "--clear-groups"]
        command = [str(self.home) + word if word[0] == "/" else word for word in command]
        named = after(f"hostname {self.job['metadata']['name']}-{index}; cd /", login + command)
        path = f"{self.home}/usr/local/bin:{os.environ['PATH']}"
        return self.start(index + 1, box + named, PATH=path, HOME="/", **variables)

    def start_pods(self, *flags):
        def value(variable, index):
            match variable:
                case {"value": str(text)}:
                    return text
                case {"valueFrom": {"fieldRef": {"fieldPath": path}}} if path == INDEX:
                    return index
                case {"valueFrom": {"secretKeyRef": _}}:
                    return SECRET
            raise AssertionError(variable)

        command = [*self.container["command"], *self.container["args"], *flags]
        return [
            self.start_container(
                index, command, **{one["name"]: value(one, index) for one in self.container["env"]}
            )
            for index in range(self.job["spec"]["completions"])
        ]

    def publish_names(self):
        """As the cluster's DNS does, if the Service is headless, and is the pods' subdomain."""
        name, service = self.job["metadata"]["name"], self.service["metadata"]["name"]
        self.assertEqual(self.job["spec"]["completionMode"], "Indexed")
        self.assertEqual(self.service["spec"]["clusterIP"], "None")
        self.assertEqual(self.service["spec"]["selector"], {"job-name": name})
        self.assertEqual(self.pod["subdomain"], service)
        with Path(f"/run/netlab/{NAME}/hosts").open("a") as hosts:
            for index in range(self.job["spec"]["completions"]):
                hosts.write(f"10.77.0.{index + 1} {name}-{index}.{service}\n")

    def test_an_evicted_pod_saves_and_the_restarted_pods_finish(self):
        self.publish_names()
        pods = self.start_pods("--epochs", "1000")
        self.assertEqual(pods[0].stdout.readline(), "training from step 0 on 2 ranks\n")
        first_process = Path(f"/proc/{pods[1].pid}/task/{pods[1].pid}/children").read_text()
        os.kill(int(first_process), signal.SIGTERM)
        ends = [self.finish(pod) for pod in pods]
        self.assert_failed(ends)
        step = re.search(r"stops, with step (\d+) saved", ends[1].stdout)[1]

        ends = [self.finish(pod) for pod in self.start_pods("--epochs", "1")]
        self.assertEqual([end.status for end in ends], [0, 0], ends)
        self.assertIn(f"training from step {step} on 2 ranks", ends[0].stdout)
        self.assertIn("2 of 2 identical bit for bit", ends[0].stdout)

    def test_the_images_compiler_and_its_own_command(self):
        package = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]
        self.assertIn(f"rust:{package['rust-version']}-", instructions("FROM")[0])
        command = [*json.loads(instructions("CMD")[0]), "--epochs", "1"]
        end = self.finish(self.start_container(0, command))
        self.assertEqual(end.status, 0, end)
        self.assertIn("2 of 2 identical bit for bit", end.stdout)
