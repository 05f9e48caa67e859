import json
from importlib.util import find_spec

import pytest
import torch
import transformers as hf

import placer
from placer.api.check import checked
from placer.errors import InputError, PlacerWarning
from placer.importers.torch.quantized_tensors import is_quantized
from tests.quantized_cases import FORMATS, SIZES, settings, stored_bytes, with_gpu_arithmetic
from tests.runtime.eager.cases import MACHINE, RENAME, TOKENS, WORDS, random_plan
from tests.runtime.weights.test_loading import GREEDY, WORKLOAD, mixture
from tests.stand_ins.lazy_copies import delayed_copies
from tests.stand_ins.lazy_memory import peak_bytes

pytestmark = pytest.mark.filterwarnings("ignore:You are calling .generate")

PIN = {"": "cuda:0", "model.layers.1": "cuda:1"}
SPLIT = {"machine": MACHINE, "rename": RENAME, "pin": PIN, "method": "single", **WORKLOAD}


def own_loaders(folder, **options):
    model = hf.AutoModelForCausalLM.from_pretrained(folder, use_kernels=False, **options)
    return with_gpu_arithmetic(model)


def logits(model):
    output = model.generate(TOKENS, **GREEDY, output_logits=True, return_dict_in_generate=True)
    return torch.stack(output.logits)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    torch.manual_seed(0)
    config = hf.LlamaConfig(**SIZES, **WORDS, tie_word_embeddings=True, attention_bias=True)
    hf.LlamaForCausalLM(config).save_pretrained(root / "plain")
    for kind in FORMATS:
        own_loaders(root / "plain", quantization_config=settings(kind)).save_pretrained(root / kind)
    return root


@pytest.mark.parametrize("kind", FORMATS)
def test_a_saved_plan_loads_a_checkpoint_that_is_resident_streamed_and_on_the_cpu(folders, kind, tmp_path):
    graph, plain = placer.from_hf(folders / kind, **WORKLOAD), own_loaders(folders / kind)
    assert graph.weight_bytes == pytest.approx(stored_bytes(plain), rel=0.02)
    devices = PIN | {"decode:model.layers.0.mlp*": "cpu"}
    streamed = {"model.layers.0.mlp": "cpu", "model.layers.1.self_attn": "cpu"}
    placer.simulate(graph, MACHINE, devices, weights=streamed).save(tmp_path / "plan.json")
    with peak_bytes() as peaks:
        model = placer.load_hf(folders / kind, plan=tmp_path / "plan.json", rename=RENAME)
    assert peaks["lazy:1"] == pytest.approx(stored_bytes(plain.model.layers[1].mlp) + 512, rel=0.02)
    with delayed_copies():
        torch.testing.assert_close(logits(model), logits(plain))
    model.save_pretrained(tmp_path / "again", save_original_format=False)  # or transformers refuses
    assert torch.equal(logits(own_loaders(tmp_path / "again")), logits(plain))


@pytest.mark.parametrize(("dtype", "kind"), [("int4", "nf4"), ("int8", "int8")])
def test_a_plain_checkpoint_is_quantised_as_it_loads_and_again_from_its_plan(folders, dtype, kind):
    model, expected = (
        placer.load_hf(folders / "plain", dtype=dtype, **SPLIT),
        logits(own_loaders(folders / kind)),
    )
    assert str(model.model.layers[1].mlp.up_proj.weight.device) == "lazy:1"
    torch.testing.assert_close(logits(model), expected)
    again = placer.load_hf(folders / "plain", plan=model.placer_plan, rename=RENAME)
    torch.testing.assert_close(logits(again), expected)


def test_products_in_another_dtype_than_the_models_leave_its_cache_in_its_own(folders):
    plain, wide = (placer.from_hf(folders / it, dtype="bfloat16", **WORKLOAD) for it in ("plain", "nf4"))
    assert wide.ops.names == plain.ops.names
    made = plain.ops.writes.values
    assert [wide.tensors.dtypes[it] for it in made] == [plain.tensors.dtypes[it] for it in made]
    pairs = zip(wide.kernels.families, wide.kernels.dtypes, strict=True)
    assert {dtype for family, dtype in pairs if "packed" in family} == {"float32"}


def test_gpt2s_transposed_layers_are_planned_as_the_linear_ones_that_replace_them(tmp_path):
    torch.manual_seed(0)
    hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=1, n_embd=64, n_head=4, **WORDS)).save_pretrained(tmp_path)
    plan = placer.simulate(
        placer.from_hf(tmp_path, dtype="int4", **WORKLOAD), MACHINE, "cuda:0", weights="cpu"
    )
    model = placer.load_hf(tmp_path, plan=plan, rename=RENAME)
    torch.testing.assert_close(
        logits(model), logits(own_loaders(tmp_path, quantization_config=settings("nf4")))
    )


@pytest.mark.parametrize("kind", ["nested", "torchao"])
def test_apply_fills_an_empty_model_from_a_quantised_checkpoint(folders, kind):
    with torch.device("meta"):
        model = hf.LlamaForCausalLM(hf.AutoConfig.from_pretrained(folders / kind)).eval()
    plan = random_plan(placer.from_hf(folders / kind, batch=2, prompt=6), 0, weights_apart=True)
    placer.apply(model, plan, rename=RENAME, checkpoint=folders / kind)
    assert is_quantized(model.model.layers[0].mlp.up_proj.weight)
    with torch.no_grad():
        torch.testing.assert_close(
            with_gpu_arithmetic(model)(TOKENS).logits, own_loaders(folders / kind)(TOKENS).logits
        )


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_qlora_step_gives_the_gradients_of_peft_on_the_librarys_own_model(folders, checkpointing):
    import peft

    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    graph = placer.from_hf(folders / "nested", batch=2, prompt=6, training=True, lora=config)
    devices = {"": "cuda:0", "*.layers.1": "cuda:1", "*.layers.0.mlp.up_proj": "cpu"}
    plan = placer.simulate(graph, MACHINE, devices, weights={"*.q_proj.base_layer": "cpu"})
    model = placer.load_hf(folders / "nested", plan=plan, rename=RENAME)
    plain = peft.get_peft_model(own_loaders(folders / "nested"), config).train()
    peft.set_peft_model_state_dict(
        plain, {k: it.cpu() for k, it in peft.get_peft_model_state_dict(model).items()}
    )
    gradients = []
    for module in (model, plain):
        if checkpointing:
            module.gradient_checkpointing_enable({"use_reentrant": False})
        module(input_ids=TOKENS, labels=TOKENS, use_cache=False).loss.backward()
        gradients.append({k: it.grad.cpu() for k, it in module.named_parameters() if it.requires_grad})
    assert len(gradients[0]) == 2 * 7 * 2
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(("dtype", "kind"), [("int4", "nf4"), ("int8", "int8")])
def test_qlora_in_bfloat16_is_exact_when_the_plain_model_runs_the_same_kernels(tmp_path, dtype, kind):
    """A stand-in rounds the gradients of SiLU and of fused attention otherwise than the CPU does."""
    import peft

    torch.manual_seed(0)
    hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, **WORDS, hidden_act="relu")).bfloat16().save_pretrained(
        tmp_path
    )
    adapters = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    config = hf.AutoConfig.from_pretrained(tmp_path, attn_implementation="eager")
    graph = placer.from_hf(config, batch=2, prompt=6, dtype=dtype, training=True, lora=adapters)
    plan = placer.simulate(graph, MACHINE, {"": "cuda:0", "*.layers.1": "cuda:1"}, weights={"*.mlp": "cpu"})
    model, wanted = placer.load_hf(tmp_path, plan=plan, rename=RENAME), settings(kind)
    wanted.bnb_4bit_compute_dtype = torch.bfloat16
    plain = own_loaders(tmp_path, quantization_config=wanted, attn_implementation="eager")
    plain = peft.get_peft_model(plain, adapters).eval()  # so that int8 takes a GPU's path on the CPU too
    peft.set_peft_model_state_dict(
        plain, {k: it.cpu() for k, it in peft.get_peft_model_state_dict(model).items()}
    )
    gradients = []
    for module in (model, plain):
        module(input_ids=TOKENS, labels=TOKENS, use_cache=False).loss.backward()
        gradients.append([it.grad.cpu() for it in module.parameters() if it.requires_grad])
    assert all(it.any() for it in gradients[0])
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.parametrize(("dtype", "kind"), [("int4", "nf4"), ("int8", "int8")])
def test_a_classifier_is_quantised_as_its_own_loader_does(tmp_path, dtype, kind):
    torch.manual_seed(0)
    hf.BertForSequenceClassification(hf.BertConfig(**SIZES, **WORDS)).save_pretrained(tmp_path)
    model = placer.load_hf(tmp_path, **SPLIT | {"dtype": dtype, "pin": {"": "cuda:0"}, "new_tokens": 0})
    plain = hf.AutoModelForSequenceClassification.from_pretrained(
        tmp_path, quantization_config=settings(kind)
    )
    with torch.no_grad():
        torch.testing.assert_close(model(TOKENS).logits, with_gpu_arithmetic(plain)(TOKENS).logits)


@pytest.mark.parametrize(("kind", "listed"), [("nf4", "mlp"), ("nf4", "p_proj"), ("torchao", "up_proj")])
def test_a_list_of_skipped_modules_is_read_as_the_loader_reads_it(folders, tmp_path, kind, listed):
    wanted = settings(kind)
    setattr(
        wanted, "llm_int8_skip_modules" if kind == "nf4" else "modules_to_not_convert", ["lm_head", listed]
    )
    own_loaders(folders / "plain", quantization_config=wanted).save_pretrained(tmp_path)
    model, plain = placer.load_hf(tmp_path, **SPLIT), own_loaders(tmp_path)
    assert model.placer_plan.graph.weight_bytes == pytest.approx(stored_bytes(plain), rel=0.02)
    torch.testing.assert_close(logits(model), logits(plain))


def test_a_model_with_no_layer_to_quantise_is_not_loaded_as_if_it_had(tmp_path):
    hf.FalconConfig(hidden_size=64, num_hidden_layers=1, num_attention_heads=4, **WORDS).save_pretrained(
        tmp_path
    )
    workload = {"prompt": 2, "training": True, "lora": 2}
    with pytest.warns(PlacerWarning, match="no layer that transformers quantises"):
        graph = placer.from_hf(tmp_path, dtype="int4", **workload)
    assert graph.weight_bytes == placer.from_hf(tmp_path, dtype="float16", **workload).weight_bytes
    with pytest.raises(InputError, match="no layer that transformers quantises"):
        placer.load_hf(tmp_path, "cpu", dtype="int4")


@pytest.mark.parametrize(
    ("dtype", "message"), [("bfloat16", "Plan with dtype='float32'"), ("fp4", "another 4-bit format")]
)
def test_a_dtype_that_a_quantised_checkpoint_cannot_take_is_refused(folders, dtype, message):
    with pytest.raises(InputError, match=message):
        placer.load_hf(folders / "nf4", dtype=dtype, **SPLIT)


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_apply_refuses_a_quantised_checkpoint_that_would_change_the_models_dtype(folders, kind):
    with torch.device("meta"):
        model = hf.LlamaForCausalLM(hf.AutoConfig.from_pretrained(folders / kind)).bfloat16()
    plan = placer.simulate(placer.from_hf(folders / kind, dtype="bfloat16", **WORKLOAD), "cpu")
    with pytest.raises(InputError, match="Plan with dtype='float32'"):
        placer.apply(model, plan, checkpoint=folders / kind)


@pytest.mark.parametrize(("planned", "given"), [("torchao", "plain"), ("plain", "nf4"), ("torchao", "int8")])
def test_a_plan_for_another_librarys_weights_is_refused(folders, planned, given):
    plan = placer.simulate(placer.from_hf(folders / planned, prompt=1), "cpu")
    with pytest.raises(InputError, match=f"made for {planned} weights"):
        placer.load_hf(folders / given, plan=plan)


def test_stacked_experts_are_planned_in_four_bits_and_refused_before_any_weight_is_read(tmp_path):
    mixture().config.save_pretrained(tmp_path)
    plan = placer.simulate(placer.from_hf(tmp_path, dtype="int4", prompt=1), "t4")
    assert plan.graph.weight_bytes < 0.17 * sum(it.nbytes for it in mixture().parameters())
    assert "cannot quantise stacked experts" in " ".join(str(plan).split())
    with pytest.raises(InputError, match="experts of MixtralForCausalLM are stacked"):
        placer.load_hf(tmp_path, "cpu", dtype="int4")


def with_settings(folder, target, stored):
    config = json.loads((folder / "config.json").read_text())
    (target / "config.json").write_text(json.dumps(config | {"quantization_config": stored}))
    return target


@pytest.mark.parametrize(("method", "missing"), [("gptq", "optimum|gptqmodel"), ("awq", "gptqmodel")])
def test_a_loader_that_is_missing_is_named_before_any_weight_is_read(folders, tmp_path, method, missing):
    if hf.utils.is_gptqmodel_available():
        pytest.skip("the loader is installed")
    with_settings(folders / "plain", tmp_path, {"quant_method": method, "bits": 4, "group_size": 32})
    with pytest.raises(InputError, match=missing):
        placer.load_hf(tmp_path, "cpu")


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU may have FP8's kernels")
def test_fp8_without_its_kernels_is_planned_and_loaded_as_floats(folders, tmp_path):
    from safetensors.torch import load_file, save_file

    with_settings(folders / "plain", tmp_path, {"quant_method": "fp8", "weight_block_size": [32, 32]})
    tensors = load_file(folders / "plain" / "model.safetensors")
    for name in [it for it in tensors if it.endswith("proj.weight")]:
        tensors[f"{name}_scale_inv"] = torch.full([size // 32 for size in tensors[name].shape], 0.01)
        tensors[name] = (tensors[name] * 100).to(torch.float8_e4m3fn)
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.warns(PlacerWarning, match="converted to float32.*compute capability 8.9"):
        model = placer.load_hf(tmp_path, **SPLIT)
    plain = own_loaders(tmp_path)
    assert model.placer_plan.graph.weight_bytes == pytest.approx(stored_bytes(plain), rel=0.01)
    torch.testing.assert_close(logits(model), logits(plain))
    assert not hasattr(model.config, "quantization_config")


def test_another_loader_that_runs_gets_a_device_map(folders, tmp_path, monkeypatch):
    from transformers.quantizers import HfQuantizer, auto
    from transformers.utils.quantization_config import QuantizationConfigMixin

    class Settings(QuantizationConfigMixin):
        def __init__(self, **given):
            vars(self).update(given)

    class Loader(HfQuantizer):
        is_trainable = is_serializable = False

        def _process_model_before_weight_loading(self, model, device_map, **_):
            model.given_map = device_map

    monkeypatch.setitem(auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "mine", Settings)
    monkeypatch.setitem(auto.AUTO_QUANTIZER_MAPPING, "mine", Loader)
    with_settings(folders / "plain", tmp_path, {"quant_method": "mine", "bits": 4})
    (tmp_path / "model.safetensors").write_bytes((folders / "plain" / "model.safetensors").read_bytes())
    model = placer.load_hf(tmp_path, "t4 + cpu", rename={"cuda:0": "lazy:2"}, evals=10, **WORKLOAD)
    assert {str(it) for it in model.given_map.values()} == {"lazy:2"}
    torch.testing.assert_close(logits(model).cpu(), logits(own_loaders(folders / "plain")))


def test_a_format_with_no_cpu_kernel_is_streamed_and_never_computed_there(folders, tmp_path):
    int4 = {"_type": "Int4WeightOnlyConfig", "_version": 2, "_data": {"group_size": 32}}
    with_settings(folders / "plain", tmp_path, {"quant_method": "torchao", "quant_type": {"default": int4}})
    graph = placer.from_hf(tmp_path, prompt=1)
    assert placer.simulate(graph, "t4 + cpu", "cuda:0", weights="cpu").fits
    with pytest.raises(InputError, match=r"q_proj.* 'cpu'"):
        placer.simulate(graph, "t4 + cpu", "cpu")
    with pytest.raises(InputError, match="no backward pass"):
        placer.from_hf(tmp_path, prompt=1, training=True, lora=2)
    if find_spec("mslk") is None:
        with pytest.raises(InputError, match="with mslk"):
            placer.load_hf(tmp_path, "t4 + cpu")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["nested", "int8", "torchao"])
def test_check_runs_a_quantised_model_and_leaves_it_as_it_was(folders, kind):
    model, inputs = own_loaders(folders / kind), {"input_ids": TOKENS, "use_cache": False}
    expected = logits(model)
    plan = placer.simulate(
        placer.from_torch(model, kwargs=inputs), "t4 + cpu", "cuda:0", weights={"*.mlp": "cpu"}
    )
    result = checked(model, plan, kwargs=inputs, with_baselines=False, rename={"cuda:0": "lazy:0"})
    assert result.passed
    assert result.outputs.share < 1e-5
    assert torch.equal(logits(model), expected)
