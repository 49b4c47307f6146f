"""Grouped products, and the mixtures of experts of transformers, against eager PyTorch."""

import pytest
import torch
from torch.export import Dim

import tilewright as tw
from tests.frontends.dynamic_models import one_build
from tests.frontends.torch_models import Function, assert_same, check_saved, mixture, normal
from tilewright.schedule import grouping

FAMILIES = {
    "Mixtral": {"num_local_experts": 4},
    "Qwen2Moe": {"num_experts": 6, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 24},
    "Qwen3Moe": {"num_experts": 6, "moe_intermediate_size": 16},
    "Olmoe": {"num_experts": 5, "eos_token_id": 2},
    "GptOss": {"num_local_experts": 4},
    "GraniteMoe": {"num_local_experts": 4},
    "Phimoe": {"num_local_experts": 4},
    "Glm4Moe": {"n_routed_experts": 8, "n_group": 2, "moe_intermediate_size": 16, "first_k_dense_replace": 0},
}


def whole_numbers(*shape, seed=0):
    """Their sums are exact in any order. PyTorch traces a grouped product only in bfloat16."""
    return normal(*shape, seed=seed).round().bfloat16()


def test_each_form_of_the_grouped_product(tmp_path):
    def forms(x, y, stack, ends):
        return {
            "rows": torch._grouped_mm(x, stack, ends),
            "transposed weights": torch._grouped_mm(x, stack.mT, ends),
            "columns": torch._grouped_mm(stack, y, ends),
            "terms": torch._grouped_mm(y, x, ends),
            "batched": torch._grouped_mm(stack, stack),
        }

    operands = whole_numbers(24, 16), whole_numbers(16, 24, seed=1), whole_numbers(4, 16, 16, seed=2)
    check_saved(forms, tmp_path, *operands, torch.tensor([8, 8, 16, 24], dtype=torch.int32))


def test_a_row_meets_only_its_own_expert(monkeypatch):
    grouped, real = [], grouping.group_rows
    monkeypatch.setattr(grouping, "group_rows", lambda *arguments: grouped.append(1) or real(*arguments))
    x, weights = whole_numbers(100, 64), whole_numbers(4, 96, 64, seed=1)
    weights[1] = torch.nan
    ends = torch.tensor([31, 31, 32, 90], dtype=torch.int32)
    module = Function(lambda x, ends: torch._grouped_mm(x, weights.mT, ends))
    model = tw.compile(module, example_inputs=(x, ends), log=False)
    result = model(x, ends)
    assert torch.equal(result[:90], module(x, ends)[:90])
    assert not result[90:].any()
    assert grouped
    assert model.report.arena_bytes < len(x) * weights[0].nbytes / 8  # No row has a copy of its weights.


@pytest.mark.full
@pytest.mark.parametrize("family", FAMILIES)
def test_a_language_model_for_any_number_of_tokens(family, tmp_path):
    net = mixture(family, **FAMILIES[family])
    module, random = Function(lambda tokens: net(tokens).logits, net), torch.Generator().manual_seed(0)
    example = torch.randint(50, (1, 7), generator=random)
    program = torch.export.export(module, (example,), dynamic_shapes=(({1: Dim("tokens", max=100)},),))
    assert "grouped_mm" in str(program.graph)
    model = one_build(program, tmp_path)
    for count in (1, 2, 7, 61):
        tokens = torch.randint(50, (1, count), generator=random)
        assert_same(model(tokens), module(tokens))


def test_a_layer_of_mixtral(tmp_path):
    layer = mixture("Mixtral", **FAMILIES["Mixtral"]).model.layers[0].mlp
    check_saved(layer, tmp_path, normal(2, 9, 32), layers=[layer])
