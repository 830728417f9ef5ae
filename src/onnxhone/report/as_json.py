"""A build's result as JSON."""

from typing import Any

from onnxhone.pipeline.results import BuildResult, Measurement, OutputResult, VariantResult
from onnxhone.report.figures import picked, versioned_json

_MOST_LISTED = 100


def _output_dict(output: OutputResult) -> dict[str, Any]:
    parts = {"lost": output.lost[:_MOST_LISTED], "unseen": output.unseen[:_MOST_LISTED]}
    return picked(output, "outputs task agreement") | parts | {"unseen_count": len(output.unseen)}


def measurement_dict(found: Measurement) -> dict[str, Any]:
    return picked(found, "target runtime verdict reason agreement labelled speedup milliseconds timing_noise") | {
        **picked(found, "device texts pace original_pace"),
        "outputs": list(map(_output_dict, found.outputs)),
        "worst_samples": [picked(sample, "label agreement") for sample in found.worst_samples],
    }


def _variant_dict(variant: VariantResult) -> dict[str, Any]:
    head = "variant path verdict reason size_bytes size speedup agreement labelled integer_layers notes"
    return picked(variant, head) | {
        "measurements": list(map(measurement_dict, variant.measurements)),
        "oldest_runtime": variant.oldest_runtime,
        "plan_path": variant.plan_path,
        "layers": variant.plan and variant.plan.to_dict()["layers"],
    }


def build_json(result: BuildResult) -> str:
    head = "model source size_bytes min_agreement data calibration_samples held_out_samples too_noisy_to_rank"
    report = picked(result, f"{head} load budget") | {
        "recommended": result.recommended and result.recommended.variant,
        "variants": list(map(_variant_dict, result.variants)),
        "previews": [picked(preview, "label confidence") for preview in result.previews],
    }
    return versioned_json(report)
