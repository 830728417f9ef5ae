"""The libraries that users load a folder with. Each test runs where its library is installed."""

import json
import os
import shutil
import subprocess
from importlib.util import find_spec

import pytest
from whole import models

import onnxhone
from onnxhone import Options
from onnxhone.whole.opening import open_job

pytestmark = pytest.mark.usefixtures("brief_timing")
CONFIGS = {
    "Seq2SeqLM": {
        "model_type": "t5",
        "is_encoder_decoder": True,
        "num_heads": 1,
        "d_kv": models.WIDTH,
        "d_model": models.WIDTH,
    }
    | {"num_layers": 1, "num_decoder_layers": 1},
    "CausalLM": {"model_type": "gpt2", "n_head": 1, "n_layer": 1, "n_embd": models.WIDTH, "n_positions": 40},
}
SCRIPT = """
const { env, Tensor, ...library } = require("@huggingface/transformers");
const [kind, folder, tokens] = process.argv.slice(1), ids = JSON.parse(tokens);
env.allowRemoteModels = false;
const row = (values) => new Tensor("int64", values.map(BigInt), [1, values.length]);
library["AutoModelFor" + kind].from_pretrained(folder)
  .then((model) => model.generate({ input_ids: row(ids), attention_mask: row(ids.map(() => 1)) }))
  .then((written) => console.log(JSON.stringify(written.tolist()[0].map(Number))));
"""


def converted(tmp_path, kind, **options):
    """The folder, a prompt, and what our own loop writes from it."""
    source = (models.translator if kind == "Seq2SeqLM" else models.language_model)(tmp_path / "tiny")
    (source / "config.json").write_text(json.dumps(CONFIGS[kind] | {"vocab_size": len(models.WORDS)}))
    prompts = models.write_samples(tmp_path / "prompts.txt", count=8)
    assert onnxhone.convert(source, tmp_path / "out", "int8-dynamic", prompts, min_agreement=0.8, **options).ok
    sample = open_job(tmp_path / "out", Options(data=prompts)).subject.dataset.held_out[0]
    words = prompts.read_text().splitlines()[sample.origins[0].line - 1].split()
    return tmp_path / "out", list(map(models.WORDS.index, words)), sample.read()["path"][0].tolist()


@pytest.fixture(scope="module")
def node():
    probe = ["node", "-e", 'require.resolve("@huggingface/transformers")']
    if not os.environ.get("CI") and (not shutil.which("node") or subprocess.run(probe, capture_output=True).returncode):
        pytest.skip("transformers.js is not installed")


@pytest.mark.parametrize("kind", CONFIGS)
def test_transformers_js_loads_the_folder_and_writes_what_we_judged(tmp_path, kind, node):
    folder, prompt, path = converted(tmp_path, kind, layout="transformers.js", save_as_external_data=True)
    done = subprocess.run(["node", "-e", SCRIPT, kind, folder, json.dumps(prompt)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)[-len(path) :] == path


@pytest.mark.skipif(find_spec("optimum") is None, reason="the extra `export` is not installed")
@pytest.mark.parametrize("kind", CONFIGS)
def test_optimum_loads_the_folder_and_writes_what_we_judged(tmp_path, kind):
    import torch
    from optimum import onnxruntime

    folder, prompt, path = converted(tmp_path, kind)
    model, ids = getattr(onnxruntime, f"ORTModelFor{kind}").from_pretrained(folder), torch.tensor([prompt])
    assert model.generate(input_ids=ids, attention_mask=torch.ones_like(ids))[0, -len(path) :].tolist() == path
