"""Commands that are given a saved plan keep its settings."""

import torch

import placer
from tests.hf_cases import generation


def test_a_resumed_search_keeps_the_micro_batches(run, folder):
    graph = placer.from_torch(torch.nn.Linear(4, 4), torch.zeros(4), training=True)
    graph.save(folder / "graph.json")
    placer.place(graph, "t4", microbatches=4, evals=1, output=folder / "plan.json")
    assert run("place graph.json --machine t4 --evals 1 --start plan.json -o plan.json").code == 0
    assert placer.Plan.load(folder / "plan.json").microbatches == 4


def test_a_device_map_is_simulated_again_as_accelerate_runs_it(run, folder):
    graph = placer.from_hf({"model_type": "llama", "num_hidden_layers": 2}, prompt=512, dtype="float16")
    plan = placer.place(graph, "t4:1500MiB + cpu", target="device-map", evals=1, output=folder / "plan.json")
    assert placer.simulate(graph, plan.machine, plan.devices, weights=plan.weights).step_ms < plan.step_ms
    assert run("simulate plan.json -o again.json").code == 0
    again = placer.Plan.load(folder / "again.json")
    assert (again.step_ms, again.target) == (plan.step_ms, "device-map")


def test_a_device_map_on_a_disk_gets_no_cache_of_experts_when_it_is_simulated_again(run, folder):
    graph, machine = generation("experts", 1, 4, dtype="bfloat16"), "cpu:8GiB + disk"
    plan = placer.simulate(graph, machine, device_map={"": "cpu", "model.layers.1": "disk"})
    cached = placer.simulate(graph, machine, plan.devices, weights=plan.weights)
    assert cached._record.expert_cache_bytes > 0
    plan.save(folder / "plan.json")
    assert run("simulate plan.json -o again.json").code == 0
    again = placer.Plan.load(folder / "again.json")
    assert (again._record.expert_cache_bytes, again.peak_bytes) == (0, plan.peak_bytes)
    assert again.step_ms == plan.step_ms
