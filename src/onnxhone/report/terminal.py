"""A build's closing table, and what its reader should know beyond the figures."""

from collections import Counter
from collections.abc import Iterator, Sequence

from onnxhone.measure.tally import Agreement
from onnxhone.pipeline.results import BuildResult, Judged, Measurement, Timed, VariantResult
from onnxhone.report.figures import brief, byte_size, duration, percent, printable, times
from onnxhone.report.generation import generation_lines
from onnxhone.report.tables import table
from onnxhone.samples.pool import count, some

HEADINGS = ("variant", "size", "time", "speed-up", "agreement", "verdict")
NOISY = "The timing was too noisy to rank the speeds. Run it again on an idle machine."
_LAYERS_NAMED, _INPUTS_NAMED = 5, 3


def agreement_text(found: Agreement | None) -> str:
    return "-" if found is None else f"{percent(found.value)} ({percent(found.low)} to {percent(found.high)})"


def measured_rows(title: str, variant: Judged) -> Iterator[tuple[str, ...]]:
    size, several = f"{byte_size(variant.size_bytes)} ({variant.size:.2f})", len(variant.measurements) > 1
    measurements: Sequence[Measurement | None] = variant.measurements
    for found in measurements or [None]:
        name = f"{title} on {found.target}" if found and several else title
        speedup = "-" if found is None or found.speedup is None else times(found.speedup)
        agreement = agreement_text(found.agreement if found else None)
        time = "-" if found is None or found.speedup is None else duration(found.milliseconds)
        yield name, size, time, speedup, agreement, found.verdict if found and several else variant.verdict


def original_time(judged: Sequence[Judged]) -> str:
    """The least of those beside each variant."""
    return duration(
        min((each.milliseconds * each.speedup for each in judged if each.milliseconds and each.speedup), default=None)
    )


def load_text(load: Timed) -> str:
    shapes = some(
        [f"{name} {'x'.join(map(str, shape))}" for name, shape in load.shapes.items() if shape], _INPUTS_NAMED
    )
    batch = f"a batch of {load.batch_size}" if load.batch_size > 1 else "one sample"
    return f"Timed on {batch} ({shapes}) with {count(load.threads, 'thread')}."


def _layer_lines(variant: VariantResult) -> Iterator[str]:
    if variant.plan is None or not variant.plan.layers:
        return
    layers = variant.plan.layers
    counts = Counter(layer.form.name for layer in layers.values())
    kernels = "" if variant.integer_layers is None else f"; {variant.integer_layers} run on integer kernels"
    yield f"layers: {', '.join(f'{count} {form}' for form, count in counts.most_common())}{kernels}"
    by_reason: dict[tuple[str, str], list[str]] = {}
    for key, layer in sorted(layers.items(), key=lambda entry: -(entry[1].sensitivity or 0)):
        if layer.reason:
            by_reason.setdefault((layer.form.name, layer.reason), []).append(key)
    for (form, reason), keys in list(by_reason.items())[:_LAYERS_NAMED]:
        yield f"{brief(keys[0])}{f' and {len(keys) - 1} more' if keys[1:] else ''}: {form} ({reason})"
    if len(by_reason) > _LAYERS_NAMED:
        yield f"the other reasons are in {variant.plan_path}"


def oldest_runtime_text(variant: VariantResult) -> str:
    if variant.oldest_runtime is None:
        return "the oldest ONNX Runtime that loads it is unknown"
    return f"it loads on ONNX Runtime from {variant.oldest_runtime} on"


def _remarks(variant: VariantResult, command: str) -> Iterator[str]:
    if variant.reason:
        yield f"{variant.verdict}: {variant.reason}"
    if variant.labelled:
        yield str(variant.labelled)
    yield from variant.notes
    yield oldest_runtime_text(variant)
    yield from (line for found in variant.measurements[:1] for line in generation_lines(found))
    yield from _layer_lines(variant)
    if variant.accepting_flags:
        yield f"to accept it as it is: {command} {variant.accepting_flags}"


def _method(result: BuildResult) -> Iterator[str]:
    measurements = [found for variant in result.variants for found in variant.measurements]
    if runtimes := dict.fromkeys(found.runtime for found in measurements):
        yield f"Measured on {' and '.join(runtimes)}, with {result.held_out_samples} held-out samples."
    if result.load:
        yield load_text(result.load)
    if tasks := dict.fromkeys(
        f"{output.outputs} as {output.task}" for found in measurements for output in found.outputs
    ):
        yield f"Judged: {'; '.join(list(tasks)[:_LAYERS_NAMED])}{'; ...' if len(tasks) > _LAYERS_NAMED else ''}."
    yield from unseen_lines(measurements)


def unseen_lines(measurements: Sequence[Measurement]) -> Iterator[str]:
    """Of the measurement that saw most."""
    outputs = (output for found in measurements for output in found.outputs if output.unseen)
    for name, unseen in {
        each.outputs: each.unseen for each in sorted(outputs, key=lambda each: -len(each.unseen))
    }.items():
        yield f"No held-out sample showed these in {name}, so they are unproven: {some(unseen)}."


def why_nothing(result: BuildResult) -> str:
    if result.budget and (fitting := result.within_budget):
        names = ", ".join(variant.variant for variant in fitting)
        return f"Nothing within {result.budget} is shown to keep the original's answers. Only these fit: {names}."
    if result.budget:
        return f"No variant is within {result.budget}, so nothing is recommended."
    if result.proven:
        return "No variant that keeps the answers is smaller or faster, so keep the original."
    return "Nothing is shown to keep the original's answers, so nothing is recommended."


def _advice(result: BuildResult) -> Iterator[str]:
    if result.too_noisy_to_rank:
        yield NOISY
    best = result.recommended
    if best is None:
        yield why_nothing(result)
    else:
        yield f"Ship {best.path}" + (", and confirm it on more samples." if best.verdict == "provisional" else "")


def print_build(result: BuildResult, command: str) -> None:
    """`command` is how the user would run the job again."""
    original = ("original", byte_size(result.size_bytes), original_time(result.variants), times(1), "", "")
    rows = [row for variant in result.variants for row in measured_rows(variant.variant, variant)]
    lines = [table(HEADINGS, [original, *rows])]
    for variant in result.variants:
        alone = f" --variants {variant.variant}" if len(result.variants) > 1 else ""
        lines += [
            "",
            f"{variant.variant}: {variant.path}",
            *(f"  {line}" for line in _remarks(variant, command + alone)),
        ]
    print(printable("\n".join([*lines, "", *_method(result), *_advice(result)])))
