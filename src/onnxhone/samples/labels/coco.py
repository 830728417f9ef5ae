"""The boxes of a COCO annotation file."""

from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from onnxhone.errors import OnnxhoneError
from onnxhone.samples.labels.by_file import Entry
from onnxhone.samples.processors import settings_in


class Objects(NamedTuple):
    """What one image shows."""

    boxes: list[dict[str, Any]]  # Each with its category_id, bbox, area and iscrowd.
    categories: dict[int, str]  # All those of the file.


def _box(found: dict[str, Any]) -> dict[str, Any]:
    left, top, width, height = map(float, found["bbox"])
    return {
        "category_id": int(found["category_id"]),
        "bbox": [left, top, width, height],
        "area": float(found.get("area", width * height)),
        "iscrowd": int(found.get("iscrowd", 0)),
    }


def coco_entries(path: Path) -> list[Entry]:
    content, boxes = settings_in(path), defaultdict(list)
    try:
        categories = {int(each["id"]): str(each["name"]) for each in content["categories"]}
        for found in content["annotations"]:
            boxes[found["image_id"]].append(_box(found))
        return [(str(each["file_name"]), Objects(boxes[each["id"]], categories)) for each in content["images"]]
    except (KeyError, TypeError, ValueError) as error:
        fault = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise OnnxhoneError(
            f"{path} does not hold COCO's annotations of boxes: {fault}",
            "give a file with images, categories, and annotations that each have a bbox",
        ) from None
