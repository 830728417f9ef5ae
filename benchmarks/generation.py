"""Folders that write text, judged and timed by Optimum's own loop, with nothing of onnxhone's.

    pip install "optimum-onnx[onnxruntime]" soundfile soxr
    python benchmarks/generation.py ORIGINAL OTHER... --samples PATH

The samples are a file of prompts, or a folder of photos or audio. Each other folder is made to take the original's
greedy path, on one thread, in turns with the original.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers
from optimum import onnxruntime as optimum

LOADERS = {
    "whisper": optimum.ORTModelForSpeechSeq2Seq,
    "vision-encoder-decoder": optimum.ORTModelForVision2Seq,
}


class Watcher(transformers.LogitsProcessor):
    """Keeps each step's scores, and forces the path if it is given one."""

    def __init__(self, path: list[int] | None) -> None:
        self.path, self.steps = path, []

    def __call__(self, _: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self.steps.append(scores[0].numpy().copy())
        if self.path is None:
            return scores
        forced = torch.full_like(scores, -1e30)
        forced[0, self.path[len(self.steps) - 1]] = 0
        return forced


def load(folder: str, config: transformers.PretrainedConfig):
    usual = optimum.ORTModelForSeq2SeqLM if config.is_encoder_decoder else optimum.ORTModelForCausalLM
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return LOADERS.get(config.model_type, usual).from_pretrained(folder, session_options=options)


def prompts(folder: str, samples: Path):
    if samples.is_file():
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        for line in samples.read_text(encoding="utf-8").splitlines():
            if tokenizer.chat_template:
                turn = [{"role": "user", "content": line}]
                yield tokenizer.apply_chat_template(
                    turn, add_generation_prompt=True, return_tensors="pt", return_dict=True
                )
            else:
                yield tokenizer(line, return_tensors="pt")
        return
    is_speech = transformers.AutoConfig.from_pretrained(folder).model_type == "whisper"
    processor = (transformers.AutoProcessor if is_speech else transformers.AutoImageProcessor).from_pretrained(folder)
    for file in sorted(samples.iterdir()):
        if not is_speech:
            from PIL import Image

            yield processor(images=Image.open(file).convert("RGB"), return_tensors="pt")
        else:
            import soundfile
            import soxr

            wave, rate = soundfile.read(file, dtype="float32")
            wanted = processor.feature_extractor.sampling_rate
            yield processor(soxr.resample(wave, rate, wanted), sampling_rate=wanted, return_tensors="pt")


def generate(model, prompt, most: int, path: list[int] | None = None) -> tuple[np.ndarray, float]:
    watcher, start = Watcher(path), time.perf_counter()
    watchers = transformers.LogitsProcessorList([watcher])
    model.generate(**prompt, do_sample=False, num_beams=1, max_new_tokens=most, logits_processor=watchers)
    return np.array(watcher.steps), time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("original")
    parser.add_argument("others", nargs="+")
    parser.add_argument("--samples", type=Path, required=True)
    parser.add_argument("--count", type=int, default=48, help="of the samples (48)")
    parser.add_argument("--tokens", type=int, default=32, help="the most to write (32)")
    options = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    config = transformers.AutoConfig.from_pretrained(options.original)
    original, others = load(options.original, config), {name: load(name, config) for name in options.others}
    kept, ratios, total = dict.fromkeys(others, 0.0), {name: [] for name in others}, 0.0
    for _, prompt in zip(range(options.count), prompts(options.others[0], options.samples), strict=False):
        scores, seconds = generate(original, prompt, options.tokens)
        chances, path = torch.tensor(scores).softmax(1).numpy(), scores.argmax(1).tolist()
        total += chances.max(1).sum()
        for name, model in others.items():
            own, own_seconds = generate(model, prompt, len(path), path)
            kept[name] += chances[range(len(path)), own.argmax(1)].sum()
            ratios[name].append(seconds / own_seconds)
    print("| Folder | Tokens kept | Speed-up |\n|---|--:|--:|")
    for name in others:
        print(f"| {name} | {kept[name] / total:.4f} | {np.median(ratios[name]):.2f} |")


if __name__ == "__main__":
    main()
