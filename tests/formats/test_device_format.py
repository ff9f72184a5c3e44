"""A paired device's files must keep opening. They are spelled out, so that no key is committed."""

import json

from hecopipe.membership.device import Device, Identity
from hecopipe.rpc.certs import fingerprint_of

CLUSTER, REVOKED = "0123456789abcdef", "f" * 32


def test_a_device_of_version_1_keeps_its_key_its_members_and_its_options(tmp_path):
    own, other = Identity.new(), Identity.new()
    leader = fingerprint_of(other.certificate.encode())
    files = {
        "device.json": {
            "cluster": CLUSTER,
            "identity": {"certificate": own.certificate, "key": own.key},
            "code_label": "K7Q",
            "host": "127.0.0.2",
            "port": 7500,
            "is_port_given": True,
            "scheduler_hint": "127.0.0.3:7470",
            "options": {"threads": ["2"]},
        },
        f"cluster-{CLUSTER}/roster.json": {
            "cluster": CLUSTER,
            "leader": leader,
            "members": [
                {"name": "first", "certificate": other.certificate},
                {"name": "second", "certificate": own.certificate},
            ],
            "revoked": [REVOKED],
            "term": 3,
            "serial": 7,
        },
        f"cluster-{CLUSTER}/addresses.json": {"by_fingerprint": {leader: "127.0.0.4:7470"}},
    }
    for name, fields in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps({"format_version": 1} | fields))

    device = Device.of_member(tmp_path)
    settings = device.settings
    assert (device.name, device.certs.key) == ("second", own.key.encode())
    assert (device.roster.version, device.roster.revoked) == ((3, leader, 7), (REVOKED,))
    assert (str(device.own_address()), settings.is_port_given) == ("127.0.0.2:7500", True)
    assert (settings.code_label, settings.options) == ("K7Q", {"threads": ["2"]})
    assert (str(device.scheduler()), settings.scheduler_hint) == (
        "127.0.0.4:7470",
        "127.0.0.3:7470",
    )
