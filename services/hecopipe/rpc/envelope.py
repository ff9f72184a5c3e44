"""Messages between services, to and from the bytes that a link carries."""

from __future__ import annotations

from google.protobuf.message import DecodeError

from hecopipe.errors import InputError, PeerError
from hecopipe.files import FilePiece
from hecopipe.gradcode import messages as coded
from hecopipe.pipeline import decoding, messages
from hecopipe.rpc.convert import from_message, to_fields
from hecopipe.v1 import envelope_pb2

Body = (
    messages.StageInput
    | messages.Report
    | messages.Saved
    | messages.Pulse
    | messages.Advice
    | messages.Failure
    | coded.Order
    | coded.Notice
    | coded.Taken
    | coded.Reply
    | decoding.Question
    | decoding.Answer
    | FilePiece
)

_KINDS: dict[str, type[Body]] = {
    "round": messages.Round,
    "tensor": messages.Tensor,
    "tied_gradient": messages.TiedGradient,
    "tally": messages.Tally,
    "commit": messages.Commit,
    "report": messages.Report,
    "saved": messages.Saved,
    "pulse": messages.Pulse,
    "advice": messages.Advice,
    "failure": messages.Failure,
    "file_piece": FilePiece,
    "order": coded.Order,
    "notice": coded.Notice,
    "taken": coded.Taken,
    "reply": coded.Reply,
    "decode": decoding.Decode,
    "call": decoding.Call,
    "answer": decoding.Answer,
    "forget": decoding.Forget,
}
_FIELDS = {kind: field for field, kind in _KINDS.items()}


def seal(epoch: int, body: Body) -> bytes:
    fields = {_FIELDS[type(body)]: to_fields(body)}
    return envelope_pb2.Envelope(epoch=epoch, **fields).SerializeToString()


def unseal(epoch: int, data: bytes | bytearray) -> Body | None:
    """None for a message of another epoch, or of a kind that only a later version knows."""
    try:
        envelope = envelope_pb2.Envelope.FromString(memoryview(data))  # type: ignore[arg-type]
        field = envelope.WhichOneof("body")
        if envelope.epoch != epoch or field is None:
            return None
        body: Body = from_message(_KINDS[field], getattr(envelope, field))
    except (DecodeError, InputError) as error:
        raise PeerError(f"a message that cannot be read: {error}") from None
    return body
