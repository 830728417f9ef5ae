"""Tiny models whose answers are looked up, with the files that real ones come with."""

import json

import numpy as np
import onnx
from onnx import numpy_helper
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
WORDS = 400  # They are w4 to w399, each with its number as its id.
TOKENS = "int64[B,S] input_ids, int64[B,S] attention_mask"


def model(text, **weights):
    made = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {text}')
    made.graph.initializer.extend(numpy_helper.from_array(np.asarray(a, np.float32), n) for n, a in weights.items())
    return made


def home(folder, original, **config):
    """The model's path, with a tokenizer and any config beside it."""
    vocabulary = {word: at for at, word in enumerate([*SPECIAL, *(f"w{n}" for n in range(4, WORDS))])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 2), ("[SEP]", 3)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    onnx.save(original, folder / "model.onnx")
    return folder / "model.onnx"


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def summing(table, name="logits"):
    """Adds up its tokens' rows of the table."""
    table = np.array(table).reshape(WORDS, -1)
    table[: len(SPECIAL)] = 0
    return model(
        f"""({TOKENS}) => (float[B,{table.shape[1]}] {name}) {{
            rows = Gather(table, input_ids)  axis = Constant<value_ints=[1]>()
            {name} = ReduceSum<keepdims=0>(rows, axis) }}""",
        table=table,
    )


def pointing(starts, ends, names=("start_logits", "end_logits")):
    """Gives each token its own two scores."""
    return model(
        f"""({TOKENS}) => (float[B,S] {names[0]}, float[B,S] {names[1]}) {{
            {names[0]} = Gather(starts, input_ids)  {names[1]} = Gather(ends, input_ids) }}""",
        starts=starts,
        ends=ends,
    )


SHADE = "top = ReduceMax<axes=[1,2,3], keepdims=0>(pixels)  shade = Cast<to=7>(top)"


def by_shade(answers, name="logits", side=8):
    """Gives the answer that a plain picture's brightest value numbers. It takes --preprocess scale=1."""
    shape = ",".join(map(str, np.shape(answers)[1:]))
    graph = f"(float[1,3,{side},{side}] pixels) => (float[1,{shape}] {name}) {{ {SHADE} {name} = Gather(all, shade) }}"
    return model(graph, all=answers)


def picture(path, shade, size=(8, 8)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, (shade, 0, 0)).save(path)
    return path


def verdicts(result):
    return [found.verdict for found in result.comparisons]


def tasks(found):
    return [output.task for output in found.measurements[0].outputs]
