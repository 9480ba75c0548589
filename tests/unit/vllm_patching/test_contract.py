"""Every name and signature of vLLM's that we use, looked up in its source. So a build for GPUs can be checked too."""

import ast
import functools
import subprocess
import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.roles import ROOT
from vllm_patching.versions import NEWEST_VERSION

OURS = ROOT / "vllm_patching"
# For each module: what we call, as we call it; and the attributes that we read. An import is checked by itself.
USED = {
    "v1.engine.async_llm": [
        "generate(prompt, params, id, lora_request=0, priority=0)",
        "pause_generation(mode=0, clear_cache=0)",
        "resume_generation()",
        "update_weight_version(label)",
        "collective_rpc(method, args=0)",
        "sleep(level, mode)",
        "wake_up(tags)",
        "shutdown()",
        *("renderer", "model_config", "vllm_config", "errored"),
    ],
    "renderers.base": ["get_tokenizer()"],
    "outputs": ["weight_versions", "prompt_logprobs", "finish_reason", "token_ids", "logprobs", "index", "text"],
    "sampling_params": [
        "output_kind",
        "flat_logprobs",
        "FINAL_ONLY",
        "logit_bias",
        "min_tokens",
        "include_stop_str_in_output",
        "prompt_logprobs",
    ],
    "config.model": [
        *("get_vocab_size()", "hf_text_config", "is_moe", "use_mla", "quantization", "max_model_len"),
        *(
            "enable_sleep_mode",
            "hf_config",
            "logprobs_mode",
            "generation_config",
            "override_generation_config",
            "skip_tokenizer_init",
        ),
    ],
    "config.cache": ["gpu_memory_utilization"],
    "config.scheduler": ["policy"],
    "utils.nccl": ["unpinned_nccl_env()"],
    "model_executor.layers.fused_moe.unquantized_fused_moe_method": [
        *("w13_weight", "w2_weight", "w13_bias", "w2_bias", "unquantized_backend", "select_unquantized_moe_backend"),
    ],
    "model_executor.layers.fused_moe.config": ["is_lora_enabled"],
    "model_executor.layers.fused_moe.runner.moe_runner": ["_fse_fuse_gate"],
    "model_executor.layers.mamba.ops.cpu.gdn_attention": ["_causal_conv1d_fwd_cpu", "_causal_conv1d_update_cpu"],
    "model_executor.models.gpt_oss": ["_load_unquantized_expert"],
    "model_executor.models.interfaces": ["_tower_model_names"],
    "model_executor.models.registry": ["models", "load_model_cls()"],
    "model_executor.models.utils": ["get_rename_mapper()", "map_name(key)"],
    "lora.punica_wrapper.punica_base": ["token_lora_indices"],
    "lora.punica_wrapper.punica_cpu": ["PunicaWrapperCPU", "add_lora_linear(y, x, a, b, scale, slices)"],
    "config.lora": ["max_lora_rank", "max_loras"],
    "config.parallel": ["world_size", "worker_extension_cls", "data_parallel_size"],
    "config.vllm": ["set_current_vllm_config(config)", "lora_config", "parallel_config"],
    "v1.worker.gpu_worker": ["get_model()", "add_lora(request)", "remove_lora(number)", "model_runner"],
    "v1.worker.worker_base": ["rank", "device", "vllm_config"],
    "v1.worker.lora_model_runner_mixin": ["lora_manager"],
    "lora.request": ["lora_name", "lora_int_id", "lora_path"],
    "lora.worker_manager": ["_adapter_manager"],
    "lora.model_manager": ["get_adapter(number)", "modules", "packed_modules", "is_supported_lora_module"],
    "lora.lora_model": ["loras"],
    "lora.lora_weights": ["lora_a", "lora_b"],
    "lora.utils": ["is_supported_lora_module(name, module, supported)"],
    "lora.layers.base_linear": ["base_layer"],
    "model_executor.layers.utils": ["dispatch_cpu_unquantized_gemm(layer, remove_weight=0)", "cpu_linear"],
    "model_executor.layers.linear": ["output_partition_sizes", "output_sizes"],
    "model_executor.layers.vocab_parallel_embedding": ["VocabParallelEmbedding", "shard_indices", "num_org_elements"],
    "model_executor.layers.fused_moe.fused_moe_method_base": ["moe_kernel"],
    "model_executor.models.transformers.base": ["packed_modules_mapping", "load_weights(tensors)", "model"],
    "model_executor.model_loader.reload.layerwise": [
        "initialize_layerwise_reload(model)",
        "finalize_layerwise_processing(model, config)",
    ],
    "plugins.endpoint_plugins.interface": [
        "attach_router(app)",
        "init_state(client, state, args)",
        "required_tasks",
        "name",
    ],
    "platforms.interface": ["is_cpu()"],
    "inputs.engine": ["tokens_input(ids)"],
    "entrypoints.launchers.api_server.entry": ["run_server(args)"],
}


class Source:
    def __init__(self, root):
        self._root = root

    @functools.cache  # noqa: B019
    def nodes(self, module):
        stem = module.replace(".", "/")
        files = [each for each in (self._root / f"{stem}.py", self._root / f"{stem}/__init__.py") if each.exists()]
        return list(ast.walk(ast.parse(files[0].read_text()))) if files else None

    def binds(self, module, name):
        """As a name of the module, or of one of its classes or their instances. A local variable does not count."""
        nodes = self.nodes(module) or []
        functions = [each for each in nodes if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef)]
        local = {id(inner) for function in functions for inner in ast.walk(function) if isinstance(inner, ast.Name)}
        for node in (each for each in nodes if id(each) not in local):
            stored = isinstance(getattr(node, "ctx", None), ast.Store)
            given = [getattr(node, each, None) for each in ("id", "attr")] if stored else []
            if isinstance(node, ast.alias | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
                given = [getattr(node, "asname", None) or node.name]
            elif isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "register_parameter":
                given = [getattr(node.args[0], "value", None)]
            if name in given:
                return True
        return self.nodes(f"{module}.{name}") is not None

    def accepts(self, module, call):
        for node in self.nodes(module) or ():
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == call.func.id:
                given, keywords = node.args, {each.arg for each in call.keywords}
                places = [each.arg for each in given.posonlyargs + given.args if each.arg != "self"]
                required = set(places[len(call.args) : len(places) - len(given.defaults)])
                required |= {
                    each.arg for each, default in zip(given.kwonlyargs, given.kw_defaults, strict=True) if not default
                }
                if len(call.args) <= len(places) and required <= keywords <= {
                    *places,
                    *(each.arg for each in given.kwonlyargs),
                }:
                    return True
        return False

    def has(self, module, use):
        parsed = ast.parse(use, mode="eval").body
        return self.accepts(module, parsed) if isinstance(parsed, ast.Call) else self.binds(module, use)


@pytest.fixture(scope="module", params=["installed", pytest.param("newest", marks=pytest.mark.slow)])
def source(request, tmp_path_factory):
    if request.param == "installed":
        return Source(Path(find_spec("vllm").origin).parents[1])
    folder, wanted = tmp_path_factory.mktemp("wheel"), "vllm=={}.{}.*".format(*NEWEST_VERSION)
    subprocess.run(
        [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:", "-d", folder, wanted],
        check=True,
    )
    return Source(zipfile.Path(next(folder.glob("vllm-*.whl"))))


def test_every_name_that_we_import_is_there(source):
    """A name that we import from two places, as it has moved, need be in only one."""
    found = {}
    for node in (node for path in OURS.glob("*.py") for node in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "vllm":
            for each in node.names:
                found[each.name] = found.get(each.name) or source.binds(node.module, each.name)
    assert len(found) > 15
    assert {name for name, there in found.items() if not there} <= {"CPUModelRunner"}  # Patched only where it exists.


def test_every_method_and_attribute_that_we_use_is_there_with_its_signature(source):
    assert [
        (module, use) for module, uses in USED.items() for use in uses if not source.has(f"vllm.{module}", use)
    ] == []


def test_the_check_sees_a_wrong_name_or_signature(source):
    wrong = ["pause_generation(clear=0)", "sleep(a, b, c, d, e, f)", "update_weight_version()", "no_such_attribute"]
    wrong.append("request")  # It is only a local variable there.
    assert not any(source.has("vllm.v1.engine.async_llm", each) for each in wrong)
