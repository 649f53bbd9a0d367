"""Pillow's `resize` on several threads, with the same pixels. On one it takes as long as encoding a tile."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from PIL import Image

_NARROWEST_BAND = 128  # pixels
_MAX_SQUASH = 1.4  # where the height shrinks far more than the width, Pillow does the columns first
_Box = tuple[int, int, int, int]


def resize(image: Image.Image, size: tuple[int, int], resample: int, threads: int) -> Image.Image:
    """Pillow filters along each row and then along each column, so each pass can be done in bands."""
    if image.size == size:
        return image
    (width, height), bands = size, min(threads, min(*image.size, *size) // _NARROWEST_BAND)
    if bands < 2 or image.height / height > _MAX_SQUASH * image.width / width:
        return image.resize(size, resample)
    if width != image.width:
        rows = pairwise(image.height * band // bands for band in range(bands + 1))
        image = _in_bands(image, [((0, a, image.width, b), (0, a, width, b)) for a, b in rows], resample)
    if height != image.height:
        columns = pairwise(width * band // bands for band in range(bands + 1))
        image = _in_bands(image, [((a, 0, b, image.height), (a, 0, b, height)) for a, b in columns], resample)
    return image


def _in_bands(image: Image.Image, bands: list[tuple[_Box, _Box]], resample: int) -> Image.Image:
    """Each band is a box of `image`, and the box of the result that it becomes."""
    result = Image.new("RGB", bands[-1][1][2:], None)

    def fill(band: tuple[_Box, _Box]) -> None:
        source, (left, top, right, bottom) = band
        result.paste(image.crop(source).resize((right - left, bottom - top), resample), (left, top))

    with ThreadPoolExecutor(len(bands)) as pool:
        list(pool.map(fill, bands))
    return result
