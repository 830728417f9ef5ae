"""A build's result as JSON."""

from dataclasses import asdict
from typing import Any

from onnxhone.pipeline.results import BuildResult, Measurement, VariantResult
from onnxhone.report.figures import versioned_json


def measurement_dict(found: Measurement) -> dict[str, Any]:
    return {
        "target": found.target,
        "runtime": found.runtime,
        "verdict": found.verdict,
        "reason": found.reason,
        "agreement": found.agreement and asdict(found.agreement),
        "outputs": [asdict(output) for output in found.outputs],
        "speedup": found.speedup,
        "milliseconds": found.milliseconds,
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
        "variants": [variant_dict(variant) for variant in result.variants],
        "previews": [{"label": preview.label, "confidence": preview.confidence} for preview in result.previews],
    }
    return versioned_json(report)
