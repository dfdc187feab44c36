"""Joined rows and the chunked output layer, against the model's own loss on the padded batch."""

import types

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from ray_ddp.data.chats.tokenized import padded
from ray_ddp.data.lengths import Lengths
from ray_ddp.integrations.causal import tokens
from ray_ddp.startup.packing import find_packing
from tests.language import tiny

LLAMA = tiny.model().double()
JOINING = tokens.Packing("model", 1000, tokens.settings_of(LLAMA))


def batch_of(rows):
    """Takes each row's tokens, of which the odd ones are labels too."""
    rows = [torch.tensor(row) for row in rows]
    return padded([{"input_ids": rows, "labels": [row.where(row % 2 == 1, -100) for row in rows]}])


def random_batch(lengths):
    draw = np.random.default_rng(0)
    return batch_of([[3, 4, 5, *draw.integers(200, size=n).tolist()] for n in lengths])


def assert_same_gradient(model, batch, packing):
    losses = (
        model(**batch, use_cache=False).loss,
        tokens.token_losses(model, batch, packing).values.mean(),
    )
    expected, found = ((x, torch.autograd.grad(x, [*model.parameters()])) for x in losses)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-5)


@settings(max_examples=25)
@given(st.lists(st.lists(st.integers(1, 4), min_size=1, max_size=60), min_size=1, max_size=6))
def test_any_rows_give_the_padded_batchs_gradient(rows):
    assert_same_gradient(LLAMA, batch_of([[2, 3], *rows]), JOINING)


@pytest.mark.parametrize(
    ("kind", "more", "longest_row"),
    [
        ("gpt2", {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0}, np.inf),
        ("cohere", {"logit_scale": 0.3}, np.inf),
        ("mistral", {"sliding_window": 20}, 20),
        ("gemma2", {"head_dim": 4, "final_logit_softcapping": 0.5}, 0),
        ("bloom", {}, 0),
        ("rwkv", {"attention_hidden_size": 16}, 0),
    ],
)
def test_the_check_takes_only_the_short_cuts_that_fit_the_model(
    monkeypatch, kind, more, longest_row
):
    monkeypatch.setattr(tokens, "CHUNK_LOGITS", 0)
    monkeypatch.setattr(tokens, "LEAST_CHUNK_TOKENS", 7)
    model, batch = tiny.model(kind, **more), random_batch([70, 5, 30])
    packing = find_packing(model, batch)
    assert packing.longest_row == longest_row
    assert_same_gradient(model, batch, packing)


def test_a_large_vocabularys_rounding_is_no_difference():
    model = tiny.model(vocab_size=50_000, initializer_range=0.5, num_hidden_layers=1)
    assert find_packing(model, random_batch([9, 5])).longest_row


def test_another_loss_or_a_hook_gets_no_short_cut():
    batch = random_batch([9, 5])
    experts = tiny.model(
        "mixtral", num_local_experts=4, output_router_logits=True, router_aux_loss_coef=1e-4
    )
    assert find_packing(experts, batch) is None
    packing = find_packing(model := tiny.model(), batch)
    model.model.embed_tokens.register_forward_hook(lambda _, __, output: output / output.shape[1])
    assert_same_gradient(model, batch, packing)


def test_a_term_that_is_switched_on_later_is_not_missed():
    class Regularized(hf.LlamaForCausalLM):
        factor = 0.0

        def forward(self, **inputs):
            output = super().forward(**inputs)
            if "labels" in inputs:
                output.loss = output.loss + self.factor * output.logits.square().mean()
            return output

    batch = random_batch([9, 5])
    assert find_packing(Regularized(LLAMA.config), batch) is None
    packing = find_packing(experts := tiny.model("mixtral", num_local_experts=4), batch)
    assert packing.applies_to(experts.eval(), batch)
    experts.config.output_router_logits = True
    assert not packing.applies_to(experts, batch)


def test_a_kernel_from_the_hub_keeps_the_short_cuts():
    norm = (model := tiny.model()).model.norm
    norm.forward = types.MethodType(type(norm).forward, norm)  # as `kernelize` sets one
    assert find_packing(model, random_batch([9, 5])).longest_row


def test_other_layouts_of_a_batch():
    rows = [{"input_ids": list(range(3, n))} for n in (9, 30, 12)]
    flat = hf.DataCollatorWithFlattening()(rows)
    packing = find_packing(LLAMA, flat)
    assert packing.longest_row
    assert_same_gradient(LLAMA, flat, packing)
    on_the_left = {name: each.flip(1) for name, each in random_batch([9, 2]).items()}
    assert_same_gradient(LLAMA, on_the_left, packing)


class Sizes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and 0 not in result.stride():
            self.shapes.append(result.shape)
        return result


def test_no_tensor_grows_as_tokens_squared_or_as_tokens_times_words(monkeypatch):
    monkeypatch.setattr(tokens, "CHUNK_LOGITS", 0)
    batch, saved = random_batch([200] + [40] * 50), []
    keeping = torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.shape) or t, lambda t: t
    )
    with Sizes() as sizes:
        with keeping:
            losses = tokens.token_losses(LLAMA, batch, JOINING).values
        losses.sum().backward()
    LLAMA.zero_grad()
    assert len(losses) > 1000
    assert max(shape.numel() for shape in sizes.shapes) < 2400 * 32
    assert sum(shape[0] for shape in saved if shape[1:] == (260,) and shape[0] != 16) <= 2 * 256
    joined = max(shape[1] for shape in sizes.shapes if shape[::2] == (1, 16))
    assert joined <= 3 + 200 + 40 * 50  # the three tokens that all rows begin with, once


def test_joined_micro_batches_have_about_as_many_tokens():
    lengths = np.random.default_rng(0).integers(20, 200, 32)
    places, groups = Lengths(lengths, are_joined=True).grouped(np.arange(32), 8, 4)
    sums = [lengths[places[each.start : each.stop]].sum() for each in groups]
    assert sorted(places) == list(range(32)) and {g.stop - g.start for g in groups} == {8}
    assert max(sums) < 1.05 * min(sums)
