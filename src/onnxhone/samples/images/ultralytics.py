"""How Ultralytics' predictor prepares images for a model that it exported, from that model's metadata."""

import re
from collections.abc import Mapping

from onnxhone.samples.images.preprocess import Layout
from onnxhone.samples.images.steps import Size


def exported_size(metadata: Mapping[str, str]) -> Size | None:
    """None unless the model is Ultralytics'."""
    sides = [int(side) for side in re.findall(r"\d+", metadata.get("imgsz", ""))]
    if not sides or "ultralytics" not in f"{metadata.get('author')} {metadata.get('description')}".lower():
        return None
    return sides[0], sides[-1]


def _is_rt_detr(metadata: Mapping[str, str]) -> bool:
    # Older exports name no head. Their description starts with the architecture, and goes on to the data's path.
    name = metadata.get("head") or metadata.get("description", "").partition(" trained on ")[0]
    return bool(re.search(r"rt-?detr", name, re.IGNORECASE))


def recorded_chain(metadata: Mapping[str, str], layout: Layout) -> str | None:
    if (size := exported_size(metadata)) is None:
        return None
    if metadata.get("task") == "classify":  # By torchvision, which scales as Pillow does.
        is_square = (layout.height or size[0]) == (layout.width or size[1])
        return f"{'resize-shortest crop' if is_square else 'resize'} unit-rgb"
    if metadata.get("task") == "depth" or _is_rt_detr(metadata):
        return "resize=linear unit-rgb"
    stride = metadata.get("stride", "")
    pads_little = stride.isdecimal() and not (layout.height or layout.width) and layout.batch == 1
    return f"letterbox=pad:114,linear{f',stride:{stride}' if pads_little else ''} unit-rgb"
