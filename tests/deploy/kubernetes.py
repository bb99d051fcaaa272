"""A real Kubernetes control plane on loopback. It makes pods, but has no node to run them."""

import json
import os
import secrets

import trustme

from tests.deploy.chart import run, succeed
from tests.support.processes import free_port, wait_for
from tests.support.programs import program


class Kubernetes:
    def __init__(self, processes):
        folder, port, token = processes.folder, free_port(), secrets.token_hex()
        authority = trustme.CA()
        authority.cert_pem.write_to_path(folder / "ca.crt")
        pair = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
        pair.write_to_path(folder / "server.pem")
        authority.private_key_pem.write_to_path(folder / "accounts.key")
        (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "ca.crt"}
        context = {"cluster": "test", "user": "admin", "namespace": "monitoring"}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "admin", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": context}],
            "current-context": "test",
        }
        (folder / "kubeconfig").write_text(json.dumps(config))
        (folder / "kubeconfig").chmod(0o600)
        # Nothing of the user's own clusters or Helm settings.
        self._env = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            "KUBECONFIG": str(folder / "kubeconfig"),
        }

        etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        processes.start(
            *(program("etcd"), f"--data-dir={folder / 'etcd'}", "--unsafe-no-fsync"),
            *(f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"),
            *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
            f"--initial-cluster=default={peer}",
        )
        api = processes.start(
            *(program("kube-apiserver"), f"--etcd-servers={etcd}", f"--secure-port={port}"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"),
            *("--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.96.0.0/24"),
            *("--tls-cert-file=server.pem", "--tls-private-key-file=server.pem"),
            *("--token-auth-file=tokens.csv", "--service-account-issuer=test"),
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
        )
        wait_for(lambda: "Serving securely" in api.output, 120, lambda: api.output)
        wait_for(lambda: self.run("kubectl", "get", "--raw=/readyz").returncode == 0, 120)
        processes.start(
            *(program("kube-controller-manager"), "--kubeconfig=kubeconfig", "--secure-port=0"),
            *("--controllers=statefulset,serviceaccount", "--leader-elect=false"),
        )

    def run(self, *command, text=""):
        return run(*command, text=text, env=self._env)

    def succeed(self, *command, text=""):
        return succeed(*command, text=text, env=self._env)

    def get(self, kinds, *flags):
        return json.loads(self.succeed("kubectl", "get", kinds, "-o=json", *flags))["items"]
