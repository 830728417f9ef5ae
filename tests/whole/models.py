"""Tiny whole models, in folders laid out as Optimum writes them, and a plain loop that generates from one."""

import json
import zlib

import numpy as np
import onnx
import onnxruntime
import soundfile
from onnx import numpy_helper
from PIL import Image

WIDTH, END, START = 128, 1, 2
WORDS = ["<pad>", "</s>", "<s>", "<user>", *(f"w{number}" for number in range(44))]
_SHAPES = {"table": (len(WORDS), WIDTH), "places": (40, WIDTH), "patches": (48, WIDTH), "frames": (400, WIDTH)}
_INTEGERS = {"zero": 0, "one": 1, "two": 2, "axis0": [0], "axis1": [1], "axes12": [1, 2]}
_INTEGERS |= {"as_patches": [0, -1, 48], "as_frames": [0, -1, 400]}
_FLOATS = {"scale": 0.1, "masked": -1e4, "sharp": 4.0, "nothing": np.zeros((0, 1, 1, WIDTH))}
_CACHE = f"float[batch,1,{{}},{WIDTH}]"


def _constant(name):
    if name in _INTEGERS or name in _FLOATS:
        return np.array(_INTEGERS[name], np.int64) if name in _INTEGERS else np.array(_FLOATS[name], np.float32)
    shape = _SHAPES.get(name, (WIDTH, WIDTH))
    spread = 1 if name in ("table", "places") else shape[0] ** -0.5
    return np.random.default_rng(zlib.crc32(name.encode())).normal(0, spread, shape).astype(np.float32)


def _graph(inputs, outputs, body):
    """Whatever it reads and does not make is a constant, the same in every graph."""

    def listed(values):
        return ", ".join(f'{kind} "{name}"' for name, kind in values.items())

    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : 17]> g ({listed(inputs)}) => ({listed(outputs)}) {{ {body} }}'
    )
    nodes = [inner for node in model.graph.node for inner in (node, *(n for a in node.attribute for n in a.g.node))]
    made = {*inputs, *(name for node in nodes for name in node.output)}
    names = sorted({name for node in nodes for name in node.input} - made)
    model.graph.initializer.extend(numpy_helper.from_array(_constant(name), name) for name in names)
    return model


def _cached(kind, source, has_past):
    lines = []
    for side in ("key", "value"):
        slot, new = f"0.{kind}{side}", f"{kind[:1]}_{side}"
        lines += [f"{new}_rows = MatMul({source}, w_{new})", f"{new} = Unsqueeze({new}_rows, axis1)"]
        joined = f'Concat<axis=2>("past_key_values.{slot}", {new})' if has_past else f"Identity({new})"
        lines.append(f'"present.{slot}" = {joined}')
    return "\n".join(lines)


def _attention(at, x, keys, values, allowed):
    scores = f"{at}_kept = Where({allowed}, {at}_scaled, masked)" if allowed else f"{at}_kept = Identity({at}_scaled)"
    return f"""
        {at}_rows = MatMul({x}, w_{at}) {at}_q = Unsqueeze({at}_rows, axis1) {at}_k = Transpose<perm=[0,1,3,2]>({keys})
        {at}_scores = MatMul({at}_q, {at}_k) {at}_scaled = Mul({at}_scores, scale) {scores}
        {at}_weights = Softmax({at}_kept) {at}_mixed = MatMul({at}_weights, {values})
        {at}_flat = Squeeze({at}_mixed, axis1) {at}_loud = Mul({at}_flat, sharp) {at} = Add({x}, {at}_loud)"""


def _mask(name, source):
    return f"{name}_flags = Cast<to=9>({source}) {name} = Unsqueeze({name}_flags, axes12)"


def _head(x):
    return f"""
        up = MatMul({x}, w_up) bent = Tanh(up) down = MatMul(bent, w_down)
        columns = Transpose(table) logits = MatMul(down, columns)"""


_CAUSAL = """
    key_shape = Shape({keys}) length = Gather(key_shape, two) id_shape = Shape(input_ids) count = Gather(id_shape, one)
    before = Sub(length, count) own = Range(before, length, one) every = Range(zero, length, one)
    column = Unsqueeze(own, axis1) causal = LessOrEqual(every, column)"""


def decoder_only():
    slots = [f"0.{side}" for side in ("key", "value")]
    inputs = {"input_ids": "int64[batch,n]", "attention_mask": "int64[batch,total]", "position_ids": "int64[batch,n]"}
    body = f"""
        words = Gather(table, input_ids) where = Gather(places, position_ids) x = Add(words, where)
        {_cached("", "x", True)} {_CAUSAL.format(keys='"present.0.key"')} {_mask("real", "attention_mask")}
        allowed = And(causal, real) {_attention("h", "x", '"present.0.key"', '"present.0.value"', "allowed")}
        {_head("h")}"""
    return _graph(
        inputs | {f"past_key_values.{slot}": _CACHE.format("past") for slot in slots},
        {"logits": f"float[batch,n,{len(WORDS)}]"} | {f"present.{slot}": _CACHE.format("total") for slot in slots},
        body,
    )


_FRONTS = {
    "text": ({"input_ids": "int64[batch,m]", "attention_mask": "int64[batch,m]"}, "x = Gather(table, input_ids)"),
    "image": (
        {"pixel_values": "float[batch,3,8,8]"},
        "cut = Reshape(pixel_values, as_patches) x = MatMul(cut, patches)",
    ),
    "audio": ({"input_values": "float[batch,t]"}, "cut = Reshape(input_values, as_frames) x = MatMul(cut, frames)"),
}
_ENCODING = "inner = MatMul(x, w_encoder) last_hidden_state = Tanh(inner)"


def encoder(kind):
    inputs, start = _FRONTS[kind]
    return _graph(inputs, {"last_hidden_state": f"float[batch,m,{WIDTH}]"}, f"{start} {_ENCODING}")


def _step(has_past, is_masked):
    cross = '"past_key_values.0.encoder.{}"' if has_past else '"present.0.encoder.{}"'
    own = '"present.0.decoder.{}"'
    return f"""
        x = Gather(table, input_ids) {_cached("decoder.", "x", has_past)} {_CAUSAL.format(keys=own.format("key"))}
        where = Gather(places, own) placed = Add(x, where)
        {_attention("h", "placed", own.format("key"), own.format("value"), "causal")}
        {"" if has_past else _cached("encoder.", "encoder_hidden_states", False)}
        {_mask("real", "encoder_attention_mask") * is_masked}
        {_attention("c", "h", cross.format("key"), cross.format("value"), "real" * is_masked)} {_head("c")}"""


def decoders(is_masked):
    """By their files' names."""
    slots = {f"0.{kind}.{side}": kind for kind in ("decoder", "encoder") for side in ("key", "value")}
    given = {"input_ids": "int64[batch,n]"} | ({"encoder_attention_mask": "int64[batch,m]"} if is_masked else {})
    states = {"encoder_hidden_states": f"float[batch,m,{WIDTH}]"}
    past = {f"past_key_values.{slot}": _CACHE.format(f"past_{kind}") for slot, kind in slots.items()}
    outputs = {"logits": f"float[batch,n,{len(WORDS)}]"}
    outputs |= {f"present.{slot}": _CACHE.format(f"all_{kind}") for slot, kind in slots.items()}
    own = {name: kind for name, kind in outputs.items() if "encoder" not in name}
    placeholders = " ".join(f'"{name}" = Identity(nothing)' for name in outputs if name not in own)
    names = ", ".join(f'"{name}"' for name in outputs)
    results = (
        ", ".join(f'float[] "{name}"' for name in outputs)
        .replace("float[]", "float[?,?,?,?]")
        .replace("[?,?,?,?]", "[?,?,?]", 1)
    )
    choice = f"""{names} = If(use_cache_branch) <
        then_branch = later () => ({results}) {{ {_step(True, is_masked)} {placeholders} }},
        else_branch = first () => ({results}) {{ {_step(False, is_masked)} }}>"""
    return {
        "decoder_model": _graph(given | states, outputs, _step(False, is_masked)),
        "decoder_with_past_model": _graph(given | past, own, _step(True, is_masked)),
        "decoder_model_merged": _graph(given | states | past | {"use_cache_branch": "bool[1]"}, outputs, choice),
    }


def tower(kind, output):
    inputs, start = _FRONTS[kind]
    body = f"{start} inner = MatMul(x, w_{kind}) {output} = ReduceMean<axes=[1], keepdims=0>(inner)"
    return _graph(dict(list(inputs.items())[:1]), {output: f"float[batch,{WIDTH}]"}, body)


def write_folder(folder, graphs, config=(), generation=None, chat=False):
    folder.mkdir(parents=True)
    for name, model in graphs.items():
        (folder / name).parent.mkdir(exist_ok=True)
        onnx.save(model, folder / f"{name}.onnx")
    vocabulary = {"type": "WordLevel", "vocab": {word: at for at, word in enumerate(WORDS)}, "unk_token": "w0"}
    special = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    added = [{"id": at, "content": word, **special} for at, word in enumerate(WORDS[:4])]
    template = "<user> {{ messages[0].content }}{% if add_generation_prompt %} <s>{% endif %}"
    files = {
        "config.json": dict(config),
        "generation_config.json": generation,
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": added,
            "pre_tokenizer": {"type": "WhitespaceSplit"},
            "model": vocabulary,
        },
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "pad_token": "<pad>",
            "eos_token": "</s>",
        }
        | ({"chat_template": template} if chat else {}),
    }
    for name, content in files.items():
        if content is not None:
            (folder / name).write_text(json.dumps(content))
    return folder


_PROCESSORS = {
    "image": {"image_processor_type": "ViTImageProcessor", "size": 8, "image_mean": [0.5] * 3, "image_std": [0.3] * 3},
    "audio": {"feature_extractor_type": "Wav2Vec2FeatureExtractor", "sampling_rate": 16000, "feature_size": 1},
}


def _with_processor(folder, kind):
    if kind in _PROCESSORS:
        (folder / "preprocessor_config.json").write_text(json.dumps(_PROCESSORS[kind]))
    return folder


def language_model(folder, chat=False, **generation):
    config = {"architectures": ["TinyForCausalLM"], "max_position_embeddings": 40}
    return write_folder(
        folder, {"model": decoder_only()}, config, {"eos_token_id": END, "max_new_tokens": 8} | generation, chat
    )


def translator(folder, kind="text", files=("decoder_model", "decoder_with_past_model", "decoder_model_merged")):
    graphs = {"encoder_model": encoder(kind)} | {name: decoders(kind == "text")[name] for name in files}
    generation = {"decoder_start_token_id": START, "eos_token_id": END, "max_length": 9}
    return _with_processor(write_folder(folder, graphs, {"max_position_embeddings": 40}, generation), kind)


def towers(folder):
    graphs = {"text_model": tower("text", "text_embeds"), "vision_model": tower("image", "image_embeds")}
    return _with_processor(write_folder(folder, graphs), "image")


def write_samples(path, kind="text", count=24):
    rng = np.random.default_rng(1)
    if kind == "text":
        path.write_text("\n".join(" ".join(rng.choice(WORDS[4:], rng.integers(3, 9))) for _ in range(count)))
        return path
    path.mkdir()
    for number in range(count):
        if kind == "image":
            Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).save(path / f"{number}.png")
        else:
            soundfile.write(path / f"{number}.wav", rng.uniform(-0.9, 0.9, 400 * rng.integers(2, 5)), 16000)
    return path


def run(path, feed):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(path, options)
    results = session.run(None, {each.name: feed[each.name] for each in session.get_inputs()})
    return {each.name: result for each, result in zip(session.get_outputs(), results, strict=True)}


def translate(folder, ids, split=False, steps=4):
    """The logits of each step, along fixed tokens."""
    mask = np.ones_like(ids)
    states = run(folder / "encoder_model.onnx", {"input_ids": ids, "attention_mask": mask})["last_hidden_state"]
    slots = [f"0.{kind}.{side}" for kind in ("decoder", "encoder") for side in ("key", "value")]
    feed = {f"past_key_values.{slot}": np.zeros((1, 1, 0, WIDTH), np.float32) for slot in slots}
    feed |= {"encoder_hidden_states": states, "encoder_attention_mask": mask}
    rows = []
    for step in range(steps):
        name = ("decoder_with_past_model" if step else "decoder_model") if split else "decoder_model_merged"
        outputs = run(
            folder / f"{name}.onnx",
            feed | {"input_ids": np.array([[START + 3 * step]]), "use_cache_branch": np.array([step > 0])},
        )
        feed |= {f"past_key_values.{slot}": outputs[f"present.{slot}"] for slot in slots[: 2 if step else 4]}
        rows.append(outputs["logits"][0, -1])
    return np.array(rows)


def edit(path, change):
    model = onnx.load(path)
    change(model)
    onnx.save(model, path)


def scale_weight(path, name, factor, offset=0):
    def change(model):
        tensor = next(each for each in model.graph.initializer if each.name == name)
        tensor.CopyFrom(
            numpy_helper.from_array(numpy_helper.to_array(tensor) * np.float32(factor) + np.float32(offset), name)
        )

    edit(path, change)
