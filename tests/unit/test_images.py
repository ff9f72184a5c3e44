import io
import tarfile
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from hecopipe.client.inputs import Inputs
from hecopipe.client.model_names import find_model
from hecopipe.client.origin import Origin
from hecopipe.core.errors import InputError
from hecopipe.data import pictures
from hecopipe.data.examples import read_labelled_image
from hecopipe.data.folders import pack_folder
from hecopipe.data.images import ImageSet
from hecopipe.schema.spec import TrainSpec

PICTURE = Image.fromarray(np.arange(48, dtype=np.uint8).reshape(6, 8) * 5)


def saved(image=PICTURE, kind="PNG", **settings):
    file = io.BytesIO()
    image.save(file, kind, **settings)
    return file.getvalue()


def cifar(*labels):
    return b"".join(bytes([n]) + b"\x10" * 1024 + b"\x20" * 1024 + b"\x30" * 1024 for n in labels)


def lay_out(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def read(path):
    scratch = path.parent / f"scratch for {path.name}"
    scratch.mkdir()
    classifier = {"config.json": b'{"model_type": "resnet"}', "model.safetensors": b""}
    model = lay_out(scratch / "model", classifier)
    inputs = Inputs.find(
        Origin(find_model(str(model))[0]), path, None, TrainSpec(workers=2), scratch
    )
    return ImageSet(inputs.paths[inputs.data], inputs.data.name, 32, scratch / "images")


def labels_of(images, examples):
    records = map(examples.record, range(len(examples)))
    return sorted(images.labels[read_labelled_image(record)[0]] for record in records)


def pixels(content):
    return np.asarray(pictures.open_tidy(pictures.tidy(content, "f", 32), 1)).astype(int)


def test_an_unlabelled_test_set_is_left_out_when_there_is_no_other_to_hold_out(tmp_path):
    names = "train/a/1.png", "train/a/2.png", "train/b/1.png", "train/b/2.png", "test/1.png"
    images = read(lay_out(tmp_path / "contest", dict.fromkeys(names, saved())))
    assert list(map(len, images.split(holds_out=True))) == [3, 1]


def test_a_folder_as_people_have_it(tmp_path):
    decomposed = unicodedata.normalize("NFD", "café")
    files = {
        "Train/cat/a.PNG": saved(),
        "Train/cat/2024/no extension": saved(kind="JPEG"),
        f"Train/{decomposed}/really a png.jpg": saved(),
        "Train/cat/._a.PNG": b"\0\5",
        "Train/cat/Thumbs.db": b"x",
        "val/café/b.webp": saved(kind="WEBP"),
        "test/cat/c.bmp": saved(kind="BMP"),
        "README.md": b"hello",
        ".DS_Store": b"",
    }
    folder = lay_out(tmp_path / "pets", files)
    (folder / "Train/cat/loop").symlink_to(folder)
    images = read(folder)
    train, held_out = images.split(holds_out=True)
    assert labels_of(images, train) == ["café", "cat", "cat"]
    assert labels_of(images, held_out) == ["café"]


def test_a_tenth_is_held_out_and_an_archive_reads_like_its_folder(tmp_path):
    folder = lay_out(tmp_path / "all", {f"{n % 2}/{n}.png": saved() for n in range(30)})
    with tarfile.open(tmp_path / "all.tgz", "w:gz") as archive:
        archive.add(folder, "./outer/inner")
    for images in map(read, (folder, tmp_path / "all.tgz")):
        train, held_out = images.split(holds_out=True)
        assert (images.labels, len(train), len(held_out)) == (["0", "1"], 27, 3)
        assert not set(train.rows) & set(held_out.rows)
        assert len(images.split(holds_out=False)[0]) == 30


@pytest.mark.parametrize(
    ("folders", "labels", "held_out"),
    [
        ("seg_train/a seg_train/b Testing/b", ["a", "b"], ["b"]),
        ("train/a train/b val/a test", ["a", "b"], ["a"]),
        ("train car", ["car", "train"], None),
    ],
)
def test_folders_of_splits_are_not_classes(tmp_path, folders, labels, held_out):
    images = read(lay_out(tmp_path / "d", {f"{f}/x.png": saved() for f in folders.split()}))
    assert images.labels == labels
    assert held_out in (None, labels_of(images, images.split(holds_out=True)[1]))


def test_the_folder_above_includes_the_one_we_are_in(tmp_path, monkeypatch):
    monkeypatch.chdir(lay_out(tmp_path / "d", {"a/x.png": saved(), "b/x.png": saved()}) / "a")
    pack_folder(Path(".."), tmp_path / "d.tar", as_images=True)
    assert read(tmp_path / "d.tar").labels == ["a", "b"]


def test_cifar(tmp_path):
    files = {"data_batch_1.bin": cifar(1, 0, 1), "test_batch.bin": cifar(0)}
    images = read(lay_out(tmp_path / "c", files | {"batches.meta.txt": b"plane\r\ncar\r\n\r\n"}))
    train, held_out = images.split(holds_out=True)
    assert labels_of(images, train) == ["car", "car", "plane"]
    assert labels_of(images, held_out) == ["plane"]
    image = pictures.open_tidy(read_labelled_image(train.record(0))[1], 3)
    assert (image.size, image.getpixel((5, 7))) == ((32, 32), (0x10, 0x20, 0x30))
    images.labels.reverse()  # as for a model that knows them in that order
    alone = read(tmp_path / "c" / "test_batch.bin").all_held_out(images)
    assert labels_of(images, alone) == ["plane"]


def test_a_picture_looks_the_same_however_it_was_saved():
    turned, exif = PICTURE.transpose(Image.Transpose.ROTATE_90), Image.Exif()
    exif[0x0112] = 6
    for content in (
        saved(PICTURE.convert("RGBA")),
        saved(PICTURE.convert("P"), "GIF"),
        saved(PICTURE.convert("CMYK"), "JPEG", quality=100),
        saved(turned, "JPEG", quality=100, exif=exif),
        saved(Image.fromarray(np.asarray(PICTURE).astype(np.uint16) * 257)),
        saved(PICTURE.convert("I"), "TIFF"),
        saved(Image.fromarray(np.asarray(PICTURE, np.float32) / 255), "TIFF"),
    ):
        assert np.abs(pixels(content) - np.asarray(PICTURE)).max() <= 4
    assert (pixels(saved(Image.new("RGBA", (2, 2)))) == 255).all()
    assert pixels(saved(PICTURE.resize((4000, 3000)), "JPEG")).shape == (48, 64)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"notes.txt": b"x"}, "has no images"),
        ({"a.png": saved(), "b/c.png": saved()}, "a.png has no class"),
        ({"a/a.png": saved(), "a/b.png": saved()}, "two classes"),
        ({"a/a.png": saved(), "b/b.heic": b"\0\0\0 ftypheic"}, "b/b.heic is not an image"),
        ({"a/a.png": saved(), "b/b.png": b""}, "b/b.png is not an image"),
        ({"a/a.jpg": saved(PICTURE.resize((40, 40)), "JPEG")[:-60]}, "a/a.jpg is damaged"),
        ({"a/a.png": saved(Image.new("1", (9000, 9000)))}, "over 80,000,000 pixels"),
        ({f"{p}/x.png": saved() for p in ("train/a", "train/b", "val/c")}, "the class 'c'"),
        ({f"{p}/x.png": saved() for p in ("train/a", "train/b", "misc")}, "the folder misc"),
        ({"data_batch_1.bin": cifar(1)[:-1]}, "cut short"),
        ({"data_batch_1.bin": cifar(1, 77)}, "the label 77"),
        ({"test_batch.bin": cifar(1, 2)}, "only test images"),
        ({"data_batch_1.bin": cifar(1), "a/a.png": saved()}, "both"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        read(lay_out(tmp_path / "data", files)).split(holds_out=True)
