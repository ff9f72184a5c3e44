"""A Kubernetes cluster of one real node. Only for the fence, which has no cgroups to give."""

import json
import os
from pathlib import Path

from support.cluster import wait_until
from support.control_plane import ControlPlane
from support.daemons import call, output

SOCKET, PODS, DNS = "/run/k8s/containerd.sock", "10.244.0.0/24", "192.0.2.1"
CONTAINERD = """
version = 2
root = "{scratch}/containerd"
state = "/run/k8s/containerd"
grpc.address = "{socket}"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "test-pause:1"
disable_cgroup = true
disable_apparmor = true
disable_hugetlb_controller = true
restrict_oom_score_adj = true
cni = {{ bin_dir = "{kit}/debian/usr/lib/cni", conf_dir = "{folder}/cni" }}
"""
BRIDGE = {
    "type": "bridge",
    "bridge": "pods",
    "isDefaultGateway": True,
    "ipam": {"type": "host-local", "subnet": PODS},
}
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "containerRuntimeEndpoint": f"unix://{SOCKET}",
    "clusterDNS": [DNS],
    "clusterDomain": "cluster.local",
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "failSwapOn": False,
    "oomScoreAdj": 0,
    "featureGates": {"KubeletInUserNamespace": True},
    "localStorageCapacityIsolation": False,
    "evictionHard": {"nodefs.available": "1%", "imagefs.available": "1%"},
    "imageGCHighThresholdPercent": 100,
}


def start_node_cluster(daemons, kit, image):
    folder, scratch = daemons.folder, Path(os.environ["FENCE_SCRATCH"])
    _start_containerd(daemons, kit, scratch, image)
    plane = ControlPlane(daemons)
    config = f"--kubeconfig={plane.config}"
    for name in ("kube-controller-manager", "kube-scheduler"):
        daemons.start(name, config, "--leader-elect=false", "--secure-port=0")
    (folder / "kubelet.json").write_text(json.dumps(KUBELET))
    daemons.start(
        "kubelet", config, f"--config={folder}/kubelet.json", f"--root-dir={scratch}/kubelet"
    )
    untouched = "max-per-core", "tcp-timeout-established", "tcp-timeout-close-wait"
    zeros = (f"--conntrack-{name}=0" for name in untouched)
    daemons.start("kube-proxy", config, f"--cluster-cidr={PODS}", "--oom-score-adj=0", *zeros)
    (folder / "Corefile").write_text(
        f". {{\nbind {DNS}\nkubernetes cluster.local {{\nkubeconfig {plane.config}\n}}\n"
        "template ANY ANY . {\nmatch ^[^.]*[.]$\nrcode NXDOMAIN\nfallthrough\n}\n}\n"
    )
    daemons.start("coredns", f"-conf={folder}/Corefile")
    output("iptables", "--wait", "--policy", "FORWARD", "ACCEPT")  # Docker has set DROP
    plane.apply(*(_volume(scratch / f"volume-{index}") for index in range(3)))
    wait_until(lambda: " Ready" in plane.kubectl("get", "nodes"), "the kubelet")
    return plane


def _start_containerd(daemons, kit, scratch, image):
    folder = daemons.folder
    (folder / "cni").mkdir()
    network = {"cniVersion": "1.0.0", "name": "pods", "plugins": [BRIDGE]}
    (folder / "cni/pods.conflist").write_text(json.dumps(network))
    settings = CONTAINERD.format(scratch=scratch, socket=SOCKET, kit=kit, folder=folder)
    (folder / "containerd.toml").write_text(settings)
    daemons.start("containerd", f"--config={folder}/containerd.toml")
    ctr = "ctr", f"--address={SOCKET}", "--namespace=k8s.io"
    wait_until(lambda: call(*ctr, "version").returncode == 0, "containerd")
    output("tar", "-cf", folder / "pause.tar", "-C", kit / "debian/usr/bin", "catatonit")
    entry = '--change=ENTRYPOINT ["/catatonit", "-P"]'
    output("docker", "import", entry, folder / "pause.tar", "test-pause:1")
    output("docker", "save", f"--output={scratch}/images.tar", image, "test-pause:1")
    output(*ctr, "images", "import", scratch / "images.tar")
    output("docker", "rmi", "test-pause:1")


def _volume(path):
    path.mkdir()
    here = {"key": "kubernetes.io/hostname", "operator": "In", "values": ["device"]}
    spec = {
        "capacity": {"storage": "20Gi"},
        "accessModes": ["ReadWriteOnce"],
        "local": {"path": str(path)},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [here]}]}},
    }
    name = {"name": path.name}
    return {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": name, "spec": spec}
