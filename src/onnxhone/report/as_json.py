"""A build's result as JSON."""

from dataclasses import asdict
from typing import Any

from onnxhone.pipeline.results import BuildResult, Measurement, OutputResult, VariantResult
from onnxhone.report.figures import versioned_json

_MOST_LISTED = 100


def _output_dict(output: OutputResult) -> dict[str, Any]:
    return {
        "outputs": output.outputs,
        "task": output.task,
        "agreement": output.agreement and asdict(output.agreement),
        "lost": list(output.lost[:_MOST_LISTED]),
        "unseen": list(output.unseen[:_MOST_LISTED]),
        "unseen_count": len(output.unseen),
    }


def measurement_dict(found: Measurement) -> dict[str, Any]:
    return {
        "target": found.target,
        "runtime": found.runtime,
        "verdict": found.verdict,
        "reason": found.reason,
        "agreement": found.agreement and asdict(found.agreement),
        "outputs": list(map(_output_dict, found.outputs)),
        "speedup": found.speedup,
        "milliseconds": found.milliseconds,
        "timing_noise": found.timing_noise,
        "worst_samples": [{"label": sample.label, "agreement": sample.agreement} for sample in found.worst_samples],
    }


def variant_dict(variant: VariantResult) -> dict[str, Any]:
    return {
        "variant": variant.variant,
        "path": str(variant.path),
        "verdict": variant.verdict,
        "reason": variant.reason,
        "size_bytes": variant.size_bytes,
        "size": variant.size,
        "speedup": variant.speedup,
        "agreement": variant.agreement,
        "integer_layers": variant.integer_layers,
        "notes": list(variant.notes),
        "measurements": [measurement_dict(found) for found in variant.measurements],
        "plan_path": variant.plan_path and str(variant.plan_path),
        "layers": variant.plan and variant.plan.to_dict()["layers"],
    }


def build_json(result: BuildResult) -> str:
    report = {
        "model": result.model,
        "source": result.source,
        "size_bytes": result.size_bytes,
        "min_agreement": result.min_agreement,
        "data": result.data,
        "calibration_samples": result.calibration_samples,
        "held_out_samples": result.held_out_samples,
        "recommended": result.recommended and result.recommended.variant,
        "too_noisy_to_rank": result.too_noisy_to_rank,
        "variants": [variant_dict(variant) for variant in result.variants],
        "previews": [{"label": preview.label, "confidence": preview.confidence} for preview in result.previews],
    }
    return versioned_json(report)
