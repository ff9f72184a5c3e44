"""Coverage-guided fuzzing of all that parses a peer's bytes.

    pip install atheris
    python tests/fuzz/fuzz.py receiver|sender|envelope|codec|pairing|roster|mdns -max_total_time=60

Checksums are put right first, or the fuzzer would never get past them. What it finds belongs in
tests/link/test_hostile_packets.py or tests/unit/test_codec.py.
"""

import atexit
import contextlib
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import atheris
import zstandard

with atheris.instrument_imports(include=["hecopipe"]):
    from hecopipe.core.errors import PeerError
    from hecopipe.gradcode.messages import (
        PartitionResult,
        Task,
        Term,
        WeightUpdate,
        WorkRequest,
        WorkResult,
    )
    from hecopipe.harq.congestion import DATAGRAMS
    from hecopipe.harq.outgoing import Priority
    from hecopipe.harq.packets import MAX_PACKET_BYTES, SYMBOL_BYTES, Framer
    from hecopipe.harq.receiver import Receiver
    from hecopipe.harq.sender import Sender
    from hecopipe.link.sealing import Seal
    from hecopipe.pipeline.messages import Microbatch, StepReport, StepRequest, TensorMessage
    from hecopipe.rpc.envelope import decode_envelope, encode_envelope
    from hecopipe.storage.files import FilePiece, FileRef

FRAMER = Framer(1)
SEAL = Seal(bytes(32), b"", 0, is_sender=False)
# Inputs stay short: one separates packets, the other stands for a symbol's worth of payload.
BETWEEN, SYMBOL = b"\xfe\xfd", b"\xfc\xfb"


def packets_in(data):
    return [
        FRAMER._checked(each.replace(SYMBOL, bytes(SYMBOL_BYTES))) for each in data.split(BETWEEN)
    ]


def as_input(packets):
    return BETWEEN.join(each[:-4] for each in packets).replace(b"\1" * SYMBOL_BYTES, SYMBOL)


def busy_sender(coded=True):
    sender = Sender(1, DATAGRAMS, coded=coded)
    for size in (3, 4 * SYMBOL_BYTES, 40 * SYMBOL_BYTES):
        sender.submit(0, b"\1" * size, Priority.GRADIENT)
    return sender


def conversation():
    sender, receiver, forward, back = busy_sender(), Receiver(1), [], []
    for tick in range(40):
        for packet in sender.packets(tick / 50):
            if packet[1] % 4:
                forward.append(packet)
                receiver.on_packet(tick / 50, packet)
        if feedback := receiver.feedback():
            back.append(feedback)
            sender.on_feedback(tick / 50 + 0.01, feedback)
    return forward, back


def fuzz_receiver(data):
    assert SEAL.open(data) is None
    receiver = Receiver(1)
    for packet in packets_in(data):
        receiver.on_packet(0, packet)
        assert len(receiver.feedback() or b"") <= MAX_PACKET_BYTES


def fuzz_sender(data):
    sender = busy_sender(coded=len(data) % 2 == 0)
    for tick, packet in enumerate(packets_in(data)):
        assert all(len(each) <= MAX_PACKET_BYTES for each in sender.packets(tick / 50))
        sender.on_feedback(tick / 50 + 0.01 * (len(packet) % 2), packet)
        sender.deadline()


def codec_target():
    import torch

    with atheris.instrument_imports(include=["hecopipe"]):
        from hecopipe.codec import encode
        from hecopipe.codec.flows import GradientDecoder, GradientEncoder

    tensor = torch.randn(9, 5) ** 7
    seeds = [encode(tensor, name) for name in ("fp32", "bf16", "int8")]
    seeds += [
        encode(tensor, "adaptive", bits=b, dither_seed=s) for b in (1, 3, 8) for s in (None, 1)
    ]
    flat, encoder = torch.randn(256, 2) @ torch.randn(2, 32), GradientEncoder()
    seeds += [encoder.encode(flat, 2, seed) for seed in range(2)]
    return lambda data: GradientDecoder(flat.device).decode(data, max_values=1 << 16), seeds


def envelope_target():
    bodies = [
        StepRequest(0, 1, 0.1, 2, (Microbatch(1, (1, 2), (2, -1)),)),
        TensorMessage(0, 1, 0, True, b"payload"),
        StepReport(0),
        WorkRequest(1, 1, (Task(0, (Term(0),)),), update=WeightUpdate((b"piece",), 7)),
        WorkResult(1, 1, 0, (PartitionResult(0, 1),), pieces=(b"piece",)),
        FilePiece(FileRef("a/b", "0" * 64, 3), 0, b"abc"),
    ]
    return lambda data: decode_envelope(data, [1]), [encode_envelope(1, body) for body in bodies]


def stranger_target(name):
    """What a device reads before it has paired."""
    sys.path.insert(0, str(Path(__file__).parents[1]))
    with atheris.instrument_imports(include=["hecopipe", "spake2.spake2"]):
        from hecopipe.membership.device import Device
        from hecopipe.membership.roster import Roster
        from hecopipe.storage.stored import to_json
        from support import pairing

    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    if name == "mdns":
        return pairing.feed_announcement, [pairing.announcement()]
    if name == "roster":
        seed = to_json(Device.found_cluster(folder, "a").roster).encode()
        return lambda data: Roster.unpacked(zstandard.compress(data)), [seed]
    target = pairing.PairingTarget(folder)
    return target.feed, target.seeds


TARGETS = {
    "receiver": lambda: (fuzz_receiver, [as_input(conversation()[0][:n]) for n in (1, 6, 60)]),
    "sender": lambda: (fuzz_sender, [as_input(conversation()[1])]),
    "envelope": envelope_target,
    "codec": codec_target,
    **{name: partial(stranger_target, name) for name in ("pairing", "roster", "mdns")},
}

if __name__ == "__main__":
    target, seeds = TARGETS[sys.argv[1]]()

    def run(data):
        with contextlib.suppress(PeerError):
            target(data)

    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([sys.argv[0], corpus, *sys.argv[2:]], run)
        atheris.Fuzz()
