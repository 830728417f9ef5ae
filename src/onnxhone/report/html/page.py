"""The report's sections, in the order in which a reader needs them."""

from base64 import b64encode
from collections.abc import Iterable, Sequence
from importlib.resources import files
from pathlib import PureWindowsPath

from onnxhone import __version__
from onnxhone.measure.tally import Agreement
from onnxhone.pipeline.results import BuildResult, Measurement, SampleResult, VariantResult, Verdict
from onnxhone.report.figures import byte_size, duration, percent, times
from onnxhone.report.generation import generation_figures
from onnxhone.report.html.layers import layer_view
from onnxhone.report.html.markup import Content, Markup, aside, table, tag
from onnxhone.report.html.tradeoffs import lowest_agreement, tradeoffs
from onnxhone.report.terminal import NOISY, load_text, oldest_runtime_text, unseen_lines, why_nothing
from onnxhone.samples.pool import some

# The browser then runs no script and fetches nothing, whatever the page holds.
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_PARTS_NAMED = 20
_NOTHING = "\N{EN DASH}"


def _badge(verdict: Verdict) -> Markup:
    return tag("span", verdict, class_=f"badge {verdict}")


def _sentence(text: str) -> str:
    start = text[:1].upper() if text.partition(" ")[0].rstrip(",").isalpha() else text[:1]  # A path keeps its case.
    return f"{start}{text[1:].removesuffix('.')}." if text else ""


def _agreement(found: Agreement | None) -> Content:
    if found is None:
        return _NOTHING
    spread = f"{percent(found.low)} to {percent(found.high)}"
    return [percent(found.value), tag("small", spread) if percent(found.low) != percent(found.high) else None]


def _speedup(speedup: float | None) -> str:
    return _NOTHING if speedup is None else times(speedup)


def _remarks(variant: VariantResult) -> str:
    return " ".join(_sentence(text) for text in (variant.reason, *variant.notes, oldest_runtime_text(variant)) if text)


def _recommendation(result: BuildResult) -> Markup:
    best = result.recommended
    noisy = aside(NOISY) if result.too_noisy_to_rank else None
    if best is None:
        heading, why = tag("h2", "Nothing to recommend"), tag("p", why_nothing(result))
        return tag("section", heading, why, noisy, id="recommendation", class_="unverified")
    figures = {
        f"{best.size:.0%} of {byte_size(result.size_bytes)}": byte_size(best.size_bytes),
        "the original's speed": best.speedup and times(best.speedup),
        f"agreement; {percent(result.min_agreement)} needed": best.agreement and percent(best.agreement),
    }
    return tag(
        "section",
        tag("h2", f"Use {best.variant} ", _badge(best.verdict)),
        tag("p", tag("code", str(best.path))),
        tag("div", (tag("p", tag("b", value), what) for what, value in figures.items() if value), class_="figures"),
        tag("p", _remarks(best)) if _remarks(best) else None,
        noisy,
        id="recommendation",
        class_=best.verdict,
    )


def _variants(result: BuildResult) -> Markup:
    rows: list[Sequence[Content]] = [("original", "", byte_size(result.size_bytes), "", "", "")]
    rows += [
        (
            tag("a", variant.variant, href=f"#{variant.variant}"),
            _badge(variant.verdict),
            [byte_size(variant.size_bytes), tag("small", f"{variant.size:.0%}")],
            [_speedup(variant.speedup), tag("small", duration(variant.milliseconds)) if variant.speedup else None],
            _agreement(lowest_agreement(variant)),
            _remarks(variant),
        )
        for variant in result.variants
    ]
    numeric = ("Size", "Speed-up", "Agreement")
    listing = table(("Variant", "Verdict", *numeric, "Remarks"), rows, numeric)
    return tag("section", tag("h2", "Variants"), listing, aside(load_text(result.load)) if result.load else None)


def _gallery(pictures: Iterable[tuple[bytes, str, str]], kind: str = "gallery") -> Markup:
    """Each JPEG with its sample's label and a remark."""
    figures = (
        tag(
            "figure",
            tag("img", src=Markup(f"data:image/jpeg;base64,{b64encode(jpeg).decode()}"), alt=label),
            tag("figcaption", remark, tag("small", PureWindowsPath(label).name, title=label)),
        )
        for jpeg, label, remark in pictures
    )
    return tag("div", figures, class_=kind)


def _data(result: BuildResult) -> Markup:
    check = (
        "These are the pictures as the model gets them, before normalization, with the original's confidence. "
        "Wrong preprocessing passes the verdict, since the original gets it too. If they look wrong, or the original "
        "is unsure of plain ones, check --preprocess."
    )
    pictures = [(preview.picture, preview.label, preview.confidence) for preview in result.previews]
    return tag(
        "section",
        tag("h2", "Data"),
        tag("p", _sentence(result.data) or "None was given. With --data, each variant is judged on real samples."),
        [_gallery(pictures), aside(check)] if pictures else None,
    )


def _worst_samples(samples: Sequence[SampleResult]) -> Content:
    def kept(sample: SampleResult) -> str:
        return "no answer to compare" if sample.agreement is None else f"{percent(sample.agreement)} kept"

    drawn, pictures, others = [], [], []
    for sample in samples:
        if drawing := sample.drawing and sample.drawing():
            drawn.append((drawing, sample.label, kept(sample)))
        elif sample.picture:
            pictures.append((sample.picture(), sample.label, kept(sample)))
        else:
            others.append((tag("code", sample.label), kept(sample)))
    sides = aside("The original's answer is on the left, and the variant's on the right.")
    return [
        tag("h3", "Samples whose outputs differ most") if samples else None,
        [sides, _gallery(drawn, "gallery pairs")] if drawn else None,
        _gallery(pictures) if pictures else None,
        table(("Sample", "Answers"), others, ["Answers"]) if others else None,
    ]


def _measurement(found: Measurement, alone: bool) -> Content:
    timing = "" if found.milliseconds is None else f": {found.milliseconds:.3g} ms, {_speedup(found.speedup)}"
    rows = [(tag("code", output.outputs), output.task, _agreement(output.agreement)) for output in found.outputs]
    texts = (
        [(tag("code", pair.label), pair.original, pair.variant) for pair in found.texts.worst] if found.texts else []
    )
    return [
        tag("p", None if alone else [_badge(found.verdict), " "], f"Target {found.target}, on {found.runtime}{timing}"),
        table(("Output", "Judged as", "Agreement"), rows, ["Agreement"]) if rows else None,
        tag("p", _sentence(f"against the labels, {found.labelled}")) if found.labelled else None,
        (tag("p", _sentence(line)) for line in generation_figures(found)),
        table(("Sample", "The original writes", "The variant writes"), texts, []) if texts else None,
        (tag("p", f"Lost in {each.outputs}: {some(each.lost, _PARTS_NAMED)}.") for each in found.outputs if each.lost),
        map(aside, unseen_lines([found])),
    ]


def _variant(variant: VariantResult) -> Markup:
    # The samples of a variant that changes no value differ only by rounding.
    lossless = variant.plan is None and variant.ok
    accepting = ["To accept it, run the command again with ", tag("code", variant.accepting_flags)]
    return tag(
        "section",
        tag("h2", variant.variant, " ", _badge(variant.verdict)),
        tag("p", tag("code", str(variant.path))),
        tag("p", _remarks(variant)) if _remarks(variant) else None,
        tag("p", accepting) if variant.accepting_flags else None,
        (_measurement(found, alone=len(variant.measurements) == 1) for found in variant.measurements),
        _worst_samples(variant.measurements[0].worst_samples) if variant.measurements and not lossless else None,
        layer_view(variant.plan.layers) if variant.plan else None,
        id=variant.variant,
        class_="variant",
    )


def build_html(result: BuildResult) -> str:
    name, best = PureWindowsPath(result.model).name, result.recommended  # It takes both kinds of slash.
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{name}: onnxhone report"),
        tag("style", Markup(files(__package__).joinpath("style.css").read_text(encoding="utf-8"))),
    )
    body = tag(
        "body",
        tag("header", tag("h1", name), aside(f"{result.model} \N{MIDDLE DOT} onnxhone {__version__}")),
        _recommendation(result),
        _variants(result),
        tradeoffs(result),
        _data(result),
        map(_variant, sorted(result.variants, key=lambda variant: variant is not best)),
    )
    return f"<!DOCTYPE html>\n{tag('html', head, body, lang='en')}\n"
