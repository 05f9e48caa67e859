import os
from dataclasses import replace

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file, save_model
from torch import nn

import placer
from placer.errors import InputError, PlacerWarning
from tests.runtime.eager.cases import MACHINE, RENAME, SIZES, TOKENS, WORDS, assert_same, by_module, fresh
from tests.stand_ins.lazy_devices import stand_ins
from tests.stand_ins.lazy_maps import on_stand_ins
from tests.stand_ins.lazy_memory import peak_bytes

pytestmark = pytest.mark.filterwarnings("ignore:You are calling .generate")

GREEDY = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
WORKLOAD = {"batch": 2, "prompt": 6, "new_tokens": 4}
X = torch.randn(3, 4)


def mixture():
    torch.manual_seed(0)
    sizes = SIZES | {"num_hidden_layers": 8, "intermediate_size": 128}
    return hf.MixtralForCausalLM(hf.MixtralConfig(**sizes, **WORDS, num_key_value_heads=2)).eval()


def limited(*sizes):
    machine = placer.Machine.load("2x rtx4090 + cpu")
    pairs = zip(machine.devices, sizes, strict=True)
    return replace(
        machine, devices=tuple(replace(it, memory_bytes=int(size), reserved_bytes=0) for it, size in pairs)
    )


@pytest.mark.slow
def test_a_sharded_mixture_of_experts_loads_within_its_devices_generates_and_saves_again(tmp_path):
    plain = mixture()
    plain.save_pretrained(tmp_path / "first", max_shard_size="200KB")
    total = sum(weight.nbytes for weight in plain.parameters())
    machine = limited(0.47 * total, 0.47 * total, 0.52 * total)
    with peak_bytes() as peaks:
        model = placer.load_hf(tmp_path / "first", machine, rename=stand_ins(machine), evals=3000, **WORKLOAD)
    plan = model.placer_plan
    assert set(plan.weights.values()) == {"cuda:0", "cuda:1", "cpu"}
    weights = dict(model.named_parameters()) | dict(model.named_buffers())
    assert {name: str(it.device).replace("lazy", "cuda") for name, it in weights.items()} == plan.weights
    for device in ("lazy:0", "lazy:1"):
        assert peaks[device] == sum(it.nbytes for it in weights.values() if str(it.device) == device)
    assert model.config._experts_implementation == "grouped_mm"
    assert "HF_DEACTIVATE_ASYNC_LOAD" not in os.environ
    assert model.generate(TOKENS, **GREEDY).tolist() == plain.generate(TOKENS, **GREEDY).tolist()

    with peak_bytes() as saving:
        model.save_pretrained(tmp_path / "second")
    assert saving["lazy:0"] <= peaks["lazy:0"]  # views of the weights, and no copies
    first = {
        key: it for file in (tmp_path / "first").glob("*.safetensors") for key, it in load_file(file).items()
    }
    assert_same(load_file(tmp_path / "second" / "model.safetensors"), first, 0)
    assert {str(it.device) for it in placer.unapply(model).parameters()} == {"cpu"}

    exported = placer.place(plan.graph, machine, target="device-map", evals=3000).device_map()
    assert set(exported.values()) == {0, 1, "cpu"}
    device_map = on_stand_ins(exported)
    model = type(plain).from_pretrained(tmp_path / "second", device_map=device_map, use_kernels=False)
    assert model.generate(TOKENS, **GREEDY).tolist() == plain.generate(TOKENS, **GREEDY).tolist()


@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_a_model_on_the_meta_device_is_filled_in_place_in_its_own_dtype_and_stays_tied(tmp_path, name):
    plain = fresh(name)
    plain.generation_config.repetition_penalty = 1.5
    plain.save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "other.safetensors")
    with torch.device("meta"):
        model = type(plain)(plain.config).double().eval()
    graph = placer.from_torch(model, kwargs={"input_ids": TOKENS, "labels": TOKENS})
    plan = placer.simulate(graph, MACHINE, {"": "cuda:0", "*.1": "cuda:1"})
    assert placer.apply(model, plan, rename=RENAME, checkpoint=tmp_path / "other.safetensors") is model
    assert model.lm_head.weight is model.get_input_embeddings().weight
    model.save_pretrained(tmp_path / "again")
    assert (
        load_file(tmp_path / "again" / "model.safetensors").keys()
        == load_file(tmp_path / "other.safetensors").keys()
    )
    assert model.generation_config.repetition_penalty == 1.5
    assert_same(model(TOKENS, labels=TOKENS).logits, plain.double()(TOKENS, labels=TOKENS).logits, 1e-9)


def test_a_weight_that_the_loader_would_round_is_refused_before_any_is_read(tmp_path):
    plain = fresh("llama")
    plain.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = type(plain)(plain.config).bfloat16().eval()
    model.model.norm.float()
    model.lm_head.float()
    plan = placer.simulate(placer.from_torch(model, kwargs={"input_ids": TOKENS, "use_cache": False}), "cpu")
    with pytest.raises(InputError, match=r"would convert model.norm.weight.* to bfloat16"):
        placer.apply(model, plan, checkpoint=tmp_path)
    assert all(weight.is_meta for weight in model.parameters())


def test_weights_that_the_loader_keeps_in_float32_are_taken(tmp_path):
    plain = fresh("t5")
    plain.save_pretrained(tmp_path)
    loaded = type(plain).from_pretrained(tmp_path, dtype=torch.float16)
    dtypes = [weight.dtype for weight in loaded.parameters()]
    assert set(dtypes) == {torch.float16, torch.float32}
    model = placer.load_hf(tmp_path, "cpu", dtype="float16", **WORKLOAD)
    assert [weight.dtype for weight in model.parameters()] == dtypes


def test_a_checkpoint_that_lacks_a_weight_is_refused(tmp_path):
    fresh("llama").save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    save_file({key: it.clone() for key, it in weights.items() if key != "model.norm.weight"}, tmp_path / "x")
    (tmp_path / "x").replace(tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=r"it lacks model\.norm\.weight"):
        placer.load_hf(tmp_path, "cpu", prompt=4, new_tokens=0, method="single")


@pytest.mark.parametrize("lacking", ["masked_spec_embed", "pooler"], ids=["never read", "result dropped"])
def test_a_checkpoint_may_lack_weights_that_no_output_depends_on(tmp_path, lacking):
    if lacking == "pooler":
        decoder = hf.BertConfig(**SIZES, **WORDS)
        config = hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(fresh("vit").config, decoder)
        plain = hf.VisionEncoderDecoderModel(config).eval()
        inputs = {"pixel_values": torch.randn(1, 3, 16, 16), "decoder_input_ids": TOKENS[:1]}
    else:
        layers = {"conv_dim": [8], "conv_stride": [320], "conv_kernel": [320], "num_conv_pos_embeddings": 2}
        plain = hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**SIZES, **layers)).eval()
        inputs = {"input_values": torch.randn(1, 6 * 320)}
    kept = {key: it for key, it in plain.state_dict().items() if lacking not in key}
    plain.save_pretrained(tmp_path, state_dict=kept)
    with pytest.warns(PlacerWarning, match=f"lacks .*{lacking}.* No output"):
        model = placer.load_hf(tmp_path, MACHINE, rename=RENAME, prompt=6, new_tokens=0, method="single")
    assert_same(model(**inputs).logits, plain(**inputs).logits)


def test_a_bare_encoder_loads_as_one_although_its_config_names_a_head(tmp_path):
    plain = hf.BertModel(hf.BertConfig(**SIZES, **WORDS)).eval()
    plain.save_pretrained(tmp_path)
    hf.BertConfig(**SIZES, **WORDS, architectures=["BertForMaskedLM"]).save_pretrained(tmp_path)
    with pytest.warns(PlacerWarning, match="loaded as a BertModel"):
        model = placer.load_hf(tmp_path, MACHINE, rename=RENAME, batch=2, prompt=6, method="single")
    assert_same(model(TOKENS).last_hidden_state, plain(TOKENS).last_hidden_state)


def test_loading_that_would_overflow_the_cpu_is_refused(tmp_path):
    plain = mixture()
    plain.save_pretrained(tmp_path)
    graph = placer.from_hf(plain.config, prompt=1)
    plan = placer.simulate(graph, limited(0, 0, 1.1 * graph.weight_bytes), "cpu")
    assert plan.fits
    with pytest.raises(InputError, match="Loading converts weights on the CPU"):
        placer.apply(plain, plan, checkpoint=tmp_path)
    with pytest.raises(placer.NoFitError, match="fits once loaded"):
        placer.load_hf(tmp_path, plan.machine, prompt=1, new_tokens=0, method="single")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"new_token": 3}, "Did you mean 'new_tokens'"), ({"dtype": "int3"}, "Unknown dtype")],
)
def test_load_hf_names_what_it_cannot_do(tmp_path, options, message):
    fresh("llama").config.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=message):
        placer.load_hf(tmp_path, "cpu", **options)


def small():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)).eval()
    model[2].weight = model[0].weight
    model[2].bias.requires_grad_(False)
    return model


def test_a_plain_module_is_filled_by_name(tmp_path):
    plain = small()
    plain[1].running_mean += 1
    save_model(plain, tmp_path / "m.safetensors")
    with torch.device("meta"):
        model = small()
    placer.apply(model, by_module(model, X, {"2": "cuda:1"}), rename=RENAME, checkpoint=tmp_path)
    assert [str(model[at].bias.device) for at in (0, 2)] == ["lazy:0", "lazy:1"]
    assert model[2].weight is model[0].weight
    assert not model[2].bias.requires_grad
    assert_same(model(X), plain(X))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("0.bias"), r"it lacks 0\.bias"),
        (lambda state: state.update({"0.bias": torch.ones(5)}), r"\(5,\) there and \(4,\) here"),
        (lambda state: state.update(extra=torch.ones(1)), "the model has no extra"),
    ],
)
def test_another_models_checkpoint_is_refused_before_anything_changes(tmp_path, change, message):
    model, state = small(), {key: it.clone() for key, it in small().state_dict().items()}
    before = model[0].weight.clone()
    change(state)
    save_file(state, tmp_path / "m.safetensors")
    with pytest.raises(InputError, match=message):
        placer.apply(model, by_module(model, X, {}), rename=RENAME, checkpoint=tmp_path)
    assert torch.equal(model[0].weight, before)


def test_what_is_no_safetensors_checkpoint_is_named(tmp_path):
    model = small()
    plan = by_module(model, X, {})
    torch.save(model.state_dict(), tmp_path / "m.pt")
    (tmp_path / "index.json").write_text('{"weight_map": {"0.bias": "gone.safetensors"}}')
    for source, message in [
        (tmp_path / "m.pt", "is not a safetensors file"),
        (tmp_path, "holds no safetensors file"),
        (tmp_path / "index.json", "every shard"),
        (tmp_path / "absent", "does not exist"),
        (model.state_dict(), "load_state_dict"),
    ]:
        with pytest.raises(InputError, match=message):
            placer.apply(model, plan, rename=RENAME, checkpoint=source)


def test_a_plan_across_hosts_is_refused_and_one_within_a_host_runs(tmp_path):
    devices = "".join(f'[[device]]\nname = "cpu"\nhost = "{host}"\n' for host in "ab")
    (tmp_path / "m.toml").write_text(devices + '[[network]]\nbandwidth = "1 GB/s"\n')
    model = small()
    graph, expected = placer.from_torch(model, X), model(X)
    with pytest.raises(InputError, match=r"spans the hosts a, b.*split_spec"):
        placer.apply(model, placer.simulate(graph, tmp_path / "m.toml", {"": "cpu@a", "2": "cpu@b"}))
    assert_same(placer.apply(model, placer.simulate(graph, tmp_path / "m.toml", "cpu@b"))(X), expected)
