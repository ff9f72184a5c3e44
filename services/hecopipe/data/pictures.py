"""Normalizing an image file to an upright, opaque JPEG or PNG that is no larger than needed."""

from __future__ import annotations

import io
import warnings

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from hecopipe.core.errors import InputError, describe

MAX_PIXELS = 80_000_000
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF")
# Images stay this much too large, so that the model's own processor does the last resizing.
_SIZE_MARGIN = 1.5


def tidy(content: bytes, name: str, wanted_side: int) -> bytes:
    Image.init()
    formats = [each for each in _FORMATS if each in Image.OPEN]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about sizes that are refused here, and odd metadata
            image = Image.open(io.BytesIO(content), formats=formats)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            return _tidy(image, content, round(wanted_side * _SIZE_MARGIN))
    except Image.DecompressionBombError:
        raise InputError(f"{name} has over {MAX_PIXELS:,} pixels: make it smaller") from None
    except UnidentifiedImageError:
        raise InputError(
            f"{name} is not an image of a known format: convert it to JPEG or PNG, or remove it"
        ) from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise InputError(f"{name} is damaged ({describe(error)}): remove it") from None


def as_png(image: Image.Image) -> bytes:
    return _saved(image, format="PNG", compress_level=1)


def open_tidy(content: bytes, channels: int) -> Image.Image:
    image = Image.open(io.BytesIO(content), formats=["JPEG", "PNG"])
    return image.convert("L" if channels == 1 else "RGB")


def _tidy(image: Image.Image, content: bytes, max_side: int) -> bytes:
    is_large = min(image.size) > max_side
    is_upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
    if image.format == "JPEG" and image.mode in ("RGB", "L") and is_upright and not is_large:
        image.load()
        return content
    is_photo = image.format in ("JPEG", "MPO")
    image.draft(None, (2 * max_side, 2 * max_side))
    image = _opaque(ImageOps.exif_transpose(image))
    if is_large:
        image = ImageOps.cover(image, (max_side, max_side), Image.Resampling.LANCZOS)
    image.info.clear()
    return _saved(image, format="JPEG", quality=95) if is_photo else as_png(image)


def _opaque(image: Image.Image) -> Image.Image:
    if image.mode[0] in "IF":  # over 8 bits, which converting would clip
        values = np.nan_to_num(np.asarray(image, np.float32)).clip(0)
        whites = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
        white = next((each for each in whites if values.max() <= each), values.max())
        return Image.fromarray((values * (255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "L" else image.convert("RGB")


def _saved(image: Image.Image, format: str, **settings: int) -> bytes:
    file = io.BytesIO()
    image.save(file, format, **settings)
    return file.getvalue()
