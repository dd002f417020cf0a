"""PIL images and arrays as a set. Each is read as the file that it would save as, so all settings apply."""

from collections.abc import Sequence
from dataclasses import dataclass
from io import BytesIO
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, ImageOps

from dinocli.data.sources.image_set import ImageSet, ImageSetBuilder
from dinocli.errors import UserError


@dataclass(frozen=True)
class InMemory(ImageSet):
    items: Sequence[Any]  # by the number that is each one's path

    @classmethod
    def of(cls, given: Any) -> "InMemory":
        """One image, a sequence of them, or an array of [images, height, width, channels]."""
        is_one = isinstance(given, Image.Image) or getattr(given, "ndim", 4) < 4
        items, names = [given] if is_one else list(given), ImageSetBuilder()
        for number, item in enumerate(items):
            if not isinstance(item, Image.Image) and getattr(item, "ndim", 0) not in (2, 3):
                raise UserError(
                    f"Item {number} is neither a PIL image nor an array of [height, width] or "
                    "[height, width, channels]. Paths cannot be mixed with those."
                )
            names.add(str(number))
        if not items:
            raise UserError("No images were given.")
        return cls(**vars(names.build()), items=items)

    def file(self, row: int) -> str:
        return ""

    def open(self, row: int) -> BinaryIO:
        import tifffile

        item, file = self.items[int(self.path(row))], BytesIO()
        if isinstance(item, Image.Image):
            is_plain = item.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
            upright = ImageOps.exif_transpose(item)
            upright.save(file, **({"format": "PNG", "compress_level": 0} if is_plain else {"format": "TIFF"}))
        else:
            values = np.atleast_3d(np.asarray(item))
            values, planes = (values, "contig") if values.shape[2] > 1 else (values[..., 0], None)
            kind = "rgb" if values.shape[2:] == (3,) else "minisblack"
            tifffile.imwrite(file, values, metadata=None, photometric=kind, planarconfig=planes)
        file.seek(0)
        return file
