"""Generate text with only the gRPC stubs, as a program in any language would.

python with_stubs.py MODEL SCHEDULER PROMPT

MODEL is a name on huggingface.co or a folder, whose files are then uploaded. The scheduler must
run without --certs.
"""

import hashlib
import sys
from collections.abc import Iterator
from pathlib import Path

import grpc

from hecopipe.v1 import scheduler_pb2, scheduler_pb2_grpc, serving_pb2, serving_pb2_grpc
from hecopipe.v1.common_pb2 import FileRef, ModelRef

PIECE_BYTES = 1 << 20


def pieces(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(lambda: file.read(PIECE_BYTES), b"")


def describe(path: Path) -> FileRef:
    digest = hashlib.sha256()
    for piece in pieces(path):
        digest.update(piece)
    return FileRef(name=path.name, sha256=digest.hexdigest(), size=path.stat().st_size)


def uploading(file: FileRef, path: Path) -> Iterator[scheduler_pb2.UploadFileRequest]:
    yield scheduler_pb2.UploadFileRequest(file=file)
    for piece in pieces(path):
        yield scheduler_pb2.UploadFileRequest(data=piece)


def main(model: str, address: str, prompt: str) -> None:
    files = [describe(path) for path in sorted(Path(model).glob("*")) if path.is_file()]
    with grpc.insecure_channel(address) as channel:
        scheduler = scheduler_pb2_grpc.SchedulerStub(channel)
        missing = scheduler.FindMissingFiles(scheduler_pb2.FindMissingFilesRequest(files=files))
        for file in missing.files:
            scheduler.UploadFile(uploading(file, Path(model, file.name)))

        serving = serving_pb2_grpc.ServingStub(channel)
        load = serving_pb2.LoadModelRequest(model=ModelRef(name=model, files=files))
        *_, loaded = serving.LoadModel(load)
        spec = serving_pb2.GenerateSpec(prompt=prompt, max_new_tokens=20)
        request = serving_pb2.GenerateRequest(model_id=loaded.model_id, spec=spec)
        for response in serving.Generate(request):
            print(response.text, end="", flush=True)
        print()


if __name__ == "__main__":
    main(*sys.argv[1:])
