"""Messages between services, to and from the bytes that a link carries."""

from __future__ import annotations

from collections.abc import Container

from google.protobuf.message import DecodeError

from hecopipe.core.errors import InputError, PeerError
from hecopipe.gradcode import messages as coded
from hecopipe.pipeline import decoding, messages
from hecopipe.rpc.convert import from_message, to_fields
from hecopipe.storage.files import FilePiece
from hecopipe.v1 import envelope_pb2

Body = (
    messages.StageInput
    | messages.StepReport
    | messages.CheckpointSaved
    | messages.QueueReport
    | messages.RateAdvice
    | messages.Failure
    | coded.WorkRequest
    | coded.RequestEnd
    | coded.WorkAck
    | coded.WorkResult
    | coded.StageTask
    | coded.StageResult
    | coded.Cancellation
    | coded.SyncTask
    | decoding.Question
    | decoding.Adapter
    | decoding.Answer
    | FilePiece
)

# By the name of the field in envelope.proto.
_KINDS: dict[str, type[Body]] = {
    "round": messages.StepRequest,
    "tensor": messages.TensorMessage,
    "tied_gradient": messages.TiedGradient,
    "tally": messages.PartialGradNorm,
    "commit": messages.GlobalGradNorm,
    "report": messages.StepReport,
    "saved": messages.CheckpointSaved,
    "pulse": messages.QueueReport,
    "advice": messages.RateAdvice,
    "failure": messages.Failure,
    "file_piece": FilePiece,
    "order": coded.WorkRequest,
    "notice": coded.RequestEnd,
    "taken": coded.WorkAck,
    "reply": coded.WorkResult,
    "stage_task": coded.StageTask,
    "stage_result": coded.StageResult,
    "cancellation": coded.Cancellation,
    "sync_task": coded.SyncTask,
    "decode": decoding.Decode,
    "call": decoding.Call,
    "answer": decoding.Answer,
    "forget": decoding.Forget,
    "adapter": decoding.Adapter,
}
_FIELDS = {kind: field for field, kind in _KINDS.items()}


def encode_envelope(plan_id: int, body: Body) -> bytes:
    fields = {_FIELDS[type(body)]: to_fields(body)}
    return envelope_pb2.Envelope(epoch=plan_id, **fields).SerializeToString()


def decode_envelope(data: bytes | bytearray, plan_ids: Container[int]) -> tuple[int, Body] | None:
    """Return the plan ID and the message, or None for another plan or an unknown kind."""
    try:
        envelope = envelope_pb2.Envelope.FromString(memoryview(data))  # type: ignore[arg-type]
        field = envelope.WhichOneof("body")
        if envelope.epoch not in plan_ids or field is None:
            return None
        body: Body = from_message(_KINDS[field], getattr(envelope, field))
    except (DecodeError, InputError) as error:
        raise PeerError(f"a message that cannot be read: {error}") from None
    return envelope.epoch, body
