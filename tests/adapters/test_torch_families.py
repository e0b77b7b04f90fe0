"""Models from `transformers` and `peft`, unchanged, train as they do in PyTorch."""

import numpy as np
import pytest

from ipujax import Layout, Trainer

torch, transformers, peft = map(pytest.importorskip, ["torch", "transformers", "peft"])
from torch_families import FAMILIES, SPEECH, make, sentences, sounds, tokens  # noqa: E402
from torch_loop import SGD, TorchLoop, assert_same_module, check, own_loss  # noqa: E402

pytestmark = pytest.mark.slow


def llama():
    return make("LlamaForCausalLM", FAMILIES["LlamaForCausalLM"][0])


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_has_pytorchs_weights_and_buffers_after_three_updates(name):
    settings, batch = FAMILIES[name]
    executor = ["spmd", "mpmd"][list(FAMILIES).index(name) % 2]
    check(make(name, settings), own_loss, batch(), Layout(split=2, executor=executor))


def test_a_loss_that_picks_rows_is_refused_and_its_way_out_works():
    def loss_fn(model, batch):
        return (model(batch["input_ids"], batch["attention_mask"]).logits ** 2).mean()

    module = make("DebertaV2ForSequenceClassification", FAMILIES["DebertaV2ForMaskedLM"][0])
    with pytest.raises(ValueError, match=r"modeling_deberta_v2\.py:\d+.*pass it no labels"):
        Trainer(module, own_loss, SGD).step(sentences())
    check(module, loss_fn, sentences(), updates=1)


def test_peft_trains_only_its_adapters_and_saves_them(tmp_path):
    module = peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    trainer = check(module, own_loss, tokens(), Layout(split=2))
    assert list(trainer.gradients(tokens())) == sorted(n for n, _ in module.named_parameters() if "lora" in n)
    trainer.model.save_pretrained(tmp_path)
    assert_same_module(peft.PeftModel.from_pretrained(llama(), tmp_path, is_trainable=True), module)


def test_a_meta_model_loads_a_saved_one_and_saves_what_it_has_learnt(tmp_path):
    (module := llama()).save_pretrained(tmp_path / "before")
    with torch.device("meta"):
        empty = llama()
    trainer = Trainer(empty, own_loss, SGD, micro_batches=2, layout=Layout(split=2, executor="mpmd"))
    trainer.load(tmp_path / "before" / "model.safetensors")
    trainer.step(tokens()), TorchLoop(module, own_loss).step(tokens())
    trainer.model.save_pretrained(tmp_path / "after")
    assert_same_module(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "after"), module)


def test_an_output_has_its_fields_by_key_attribute_and_position():
    def fields(model, ids):
        output = model(ids, output_hidden_states=True)
        assert (output.loss, "loss" in output, len(output.hidden_states)) == (None, False, 3)
        return output.logits, output["logits"], output[0]

    trainer, ids = Trainer(module := llama()), tokens()["input_ids"]
    expected = module.eval()(torch.tensor(ids)).logits.detach()
    for found in (*trainer.predict(ids, fields), trainer.predict(ids).logits):
        np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("setting", "message"),
    [({"layerdrop": 0.1}, "it is layerdrop"), ({"apply_spec_augment": True}, "apply_spec_augment=False")],
)
def test_what_speech_models_draw_on_the_host_is_refused(setting, message):
    module = make("Wav2Vec2ForSequenceClassification", SPEECH | {"mask_time_length": 2})
    module.config.update(setting)
    with pytest.raises(ValueError, match=rf"The module wav2vec2.*modeling_wav2vec2\.py:\d+.*{message}"):
        Trainer(module, own_loss, SGD).step(sounds())
