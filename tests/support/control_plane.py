"""A real Kubernetes API server, with its etcd."""

import json
import secrets

from hecopipe.rpc.certs import write_certs
from support.cluster import free_port, wait_until
from support.daemons import call, output


class ControlPlane:
    def __init__(self, daemons):
        folder, token = daemons.folder, secrets.token_hex(16)
        etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        port, self.config = free_port(), folder / "kubeconfig"
        write_certs(folder / "keys")  # for a key that signs tokens
        (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        daemons.start(
            "etcd", f"--data-dir={folder / 'etcd'}", f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}", f"--listen-peer-urls={peer}", "--unsafe-no-fsync",
        )  # fmt: skip
        daemons.start(
            "kube-apiserver", f"--etcd-servers={etcd}", f"--cert-dir={folder / 'serving'}",
            "--bind-address=127.0.0.1", f"--secure-port={port}", "--advertise-address=192.0.2.1",
            "--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.96.0.0/24",
            f"--token-auth-file={folder / 'tokens.csv'}", "--authorization-mode=RBAC",
            "--service-account-issuer=https://localhost",
            f"--service-account-key-file={folder / 'keys/tls.crt'}",
            f"--service-account-signing-key-file={folder / 'keys/tls.key'}",
        )  # fmt: skip
        server = {"server": f"https://127.0.0.1:{port}", "insecure-skip-tls-verify": True}
        context = {"cluster": "test", "user": "admin", "namespace": "hecopipe"}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "admin", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": context}],
        }
        self.config.write_text(json.dumps(config))
        self._kubectl = "kubectl", f"--kubeconfig={self.config}", f"--cache-dir={folder / 'cache'}"
        wait_until(lambda: self.tries("get", "--raw=/readyz").returncode == 0, "the API server")

    def tries(self, *arguments, **options):
        return call(*self._kubectl, *arguments, **options)

    def kubectl(self, *arguments, **options):
        return output(*self._kubectl, *arguments, **options)

    def get(self, *arguments):
        return json.loads(self.kubectl("get", "--output=json", *arguments))

    def apply(self, *resources):
        items = {"apiVersion": "v1", "kind": "List", "items": resources}
        self.kubectl("apply", "--filename=-", input=json.dumps(items))
