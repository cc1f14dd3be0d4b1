"""The CPU engine's numeric kernels against plain formulas. The job tests run them inside vLLM."""

import pytest
import torch
from torch.nn import functional
from transformers import GptOssConfig, MixtralConfig, TopKLogitsWarper, TopPLogitsWarper
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

from skyrl_core.cpu_linear import linear, uses_onednn
from skyrl_core.inference.cpu import attention, delta_net, experts, sampling
from skyrl_core.inference.cpu.packed_weights import PackedWeights


@pytest.mark.parametrize("window", [-1, 5])
@pytest.mark.parametrize("sharing", [False, True])
@pytest.mark.parametrize("has_sinks", [False, True])
def test_paged_attention_with_mixed_prefill_and_decode(window, sharing, has_sinks):
    torch.manual_seed(0)
    sinks = 2 + torch.randn(6) if has_sinks else torch.full((6,), -torch.inf)
    lengths, queries, block = [9, 300, 20, 3, 11, 280, 500, 299, 290, 295, 330], [9, 1, 6, 1, 1, 1, 1, 7, 1, 1, 1], 4
    table = torch.randperm(len(lengths) * 125).view(-1, 125).int()
    if sharing:  # request 5 writes the last token of a block that the others have too
        table[[5, 6, 7], :70], table[9, :66] = table[1, :70].clone(), table[8, :66]
    key_cache, value_cache = torch.randn(2, table.numel(), 2, block, 8)
    keys, values = torch.randn(2, table.numel() * block, 2, 8)
    query = torch.randn(sum(queries), 6, 8)
    starts = torch.tensor([0, *queries]).cumsum(0).int()
    expected = []
    for request, (length, count) in enumerate(zip(lengths, queries, strict=True)):
        slots = table[request, torch.arange(length) // block].long() * block + torch.arange(length) % block
        key, value = keys[slots], values[slots]
        attention.cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, "vec")
        for offset in range(count):
            end = length - count + offset + 1
            seen = slice(max(0, end - window) if window > 0 else 0, end)
            k, v = (tensor[seen].repeat_interleave(3, 1).double() for tensor in (key, value))
            scores = torch.einsum("hd,khd->hk", query[starts[request] + offset].double(), k) * 0.3
            weights = torch.cat([scores, sinks[:, None]], dim=1).softmax(-1)[:, :-1]
            expected.append(torch.einsum("hk,khd->hd", weights, v))
    output = torch.empty_like(query)
    plan = attention.cpu_attn_get_scheduler_metadata(
        num_reqs=len(lengths), seq_lens=torch.tensor(lengths), query_start_loc=starts
    )
    attention.cpu_attention_with_kv_cache(
        query=query,
        key_cache=key_cache,
        value_cache=value_cache,
        output=output,
        scale=0.3,
        causal=True,
        sliding_window=window,
        block_table=table,
        scheduler_metadata=plan,
        alibi_slopes=None,
        softcap=0,
        s_aux=sinks if has_sinks else None,
    )
    torch.testing.assert_close(output, torch.stack(expected).float())
    cohorts = plan.cohorts(table, key_cache, 6, window)
    read_once = sum(len(cohort.tokens) for cohort in cohorts if cohort.shared_pages is not None)
    assert read_once == (5 if sharing and window < 0 else 0)


@pytest.mark.parametrize("tokens", [1, 64, 150])
def test_the_delta_rule_equals_its_recurrence(tokens):
    torch.manual_seed(tokens)
    query, key = torch.randn(2, 3, tokens, 2, 8)
    value = torch.randn(3, tokens, 4, 6)
    log_decay = -torch.rand(3, tokens, 4) * torch.tensor([0.01, 0.1, 1, 30])
    beta = torch.rand(3, tokens, 4)
    start = torch.randn(3, 4, 6, 8)
    state = start.double()
    expected = []
    for t in range(tokens):
        q, k = (functional.normalize(each[:, t, [0, 0, 1, 1]].double(), dim=-1)[..., None] for each in (query, key))
        state = state * log_decay[:, t, :, None, None].exp()
        state = state + beta[:, t, :, None, None] * (value[:, t, :, :, None] - state @ k) @ k.mT
        expected.append((state @ q)[..., 0] / 8**0.5)
    found = delta_net.delta_rule(query, key, value, log_decay, beta, start)
    torch.testing.assert_close(found, (torch.stack(expected, 1).float(), state.float()), atol=1e-4, rtol=1e-4)


def test_the_convolution_in_pieces_equals_torchs_in_one():
    torch.manual_seed(0)
    inputs, weight, bias = torch.randn(2, 9, 5), torch.randn(5, 4), torch.randn(5)
    whole = functional.conv1d(functional.pad(inputs.mT, (3, 0)), weight[:, None], bias, groups=5)
    history = torch.zeros(2, 3, 5)
    pieces = []
    for piece in inputs.split([1, 6, 2], dim=1):
        output, history = delta_net.convolve(piece, history, weight, bias)
        pieces.append(output)
    torch.testing.assert_close(torch.cat(pieces, dim=1), functional.silu(whole).mT)


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "swigluoai"])
@torch.no_grad()
def test_experts_equal_those_of_transformers(activation):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 12, "num_local_experts": 5, "experts_implementation": "eager"}
    if activation == "swigluoai":
        theirs = GptOssExperts(GptOssConfig(**sizes))
        gate_up = experts.Projection(theirs.gate_up_proj.mT, theirs.gate_up_proj_bias)
        down = experts.Projection(theirs.down_proj.mT, theirs.down_proj_bias)
    else:
        theirs = MixtralExperts(MixtralConfig(**sizes, hidden_act=activation.replace("_", "_pytorch_")))
        gate_up, down = (experts.Projection(weight, None) for weight in (theirs.gate_up_proj, theirs.down_proj))
    for parameter in theirs.parameters():
        parameter.normal_()  # large enough for gpt-oss's clamps to act
    hidden = torch.randn(20, 16)
    shares, chosen = torch.rand(20, 5).topk(2)
    mixed = experts.mix_experts(hidden, gate_up, down, activation, chosen, shares)
    torch.testing.assert_close(mixed, theirs(hidden, chosen, shares), atol=1e-4, rtol=1e-4)
    without_first = experts.mix_experts(hidden, gate_up, down, activation, chosen.where(chosen > 0, -1), shares)
    torch.testing.assert_close(without_first, theirs(hidden, chosen, shares * (chosen > 0)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("vocabulary", [200, 256 * 128])
def test_truncation_keeps_what_transformers_keeps(vocabulary):
    torch.manual_seed(0)
    logits, k, p = torch.randn(4, vocabulary) * 3, [20, 3, 200, 50], [0.95, 1.0, 0.5, 0.01]
    logits[1, 130:133] = torch.tensor([21.0, 22.0, 20.0])  # all of the best in one block
    truncated = sampling.apply_top_k_top_p(logits.clone(), torch.tensor(k), torch.tensor(p))
    for row in range(4):
        expected = TopPLogitsWarper(p[row])(None, TopKLogitsWarper(k[row])(None, logits[row : row + 1]))
        assert torch.equal(truncated[row], expected[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_records_of_sampled_tokens(dtype):
    logits = torch.full((3, 11), -torch.inf, dtype=dtype)
    logits[0, [2, 9]] = torch.tensor([1.0, 3.0], dtype=dtype)
    logits[1, [0, 1, 8, 10]] = 0.5
    logits[2] = 0
    tokens = torch.tensor([2, 10, 4])
    logprobs = sampling.token_logprobs(logits, tokens[:, None])[:, 0]
    assert logprobs.exp().tolist() == pytest.approx([1 / (1 + torch.e**2), 1 / 4, 1 / 11])
    assert sampling.token_ranks(logits, tokens).tolist() == [2, 4, 11]
    ids, bitmaps, counts = sampling.kept_sets(logits, torch.tensor([True, True, False]), width=3)
    assert counts.tolist() == [2, 4, 0]
    assert (ids[0, :2].tolist(), ids[1].tolist()) == ([2, 9], [0, 1, 8])
    assert bitmaps.tolist() == [[0b100, 0b10], [0b11, 0b101], [0, 0]]


@pytest.mark.parametrize("varying", ["seed", "position"])
def test_samples_follow_the_distribution_whatever_the_batch(varying):
    draws, probabilities = 5000, torch.zeros(500)
    probabilities[[1, 127, 128, 130, 499]] = torch.tensor([0.3, 0.2, 0.1, 0.25, 0.15])
    slots, logits = torch.arange(draws), probabilities.log().repeat(draws, 1)
    seeds, positions = (slots, slots * 0) if varying == "seed" else (slots * 0, slots)

    def sample(rows):
        return sampling.gumbel_sample_cpu(
            logits[rows], slots[rows], torch.ones(draws), seeds, positions[rows], False, False, False
        )

    tokens = sample(slice(None))
    shares = tokens.bincount(minlength=500) / draws
    assert shares.tolist() == pytest.approx(probabilities.tolist(), abs=0.025)
    assert not shares[probabilities == 0].any()
    assert torch.equal(sample(slice(100, 150)), tokens[100:150])


@pytest.mark.parametrize("rows", [0, 1, 20, 200])
def test_linear_and_its_gradients_equal_torchs_in_float64(rows):
    torch.manual_seed(rows)
    given = [torch.randn(shape, requires_grad=True) for shape in ((1, rows, 70), (33, 70), (33,))]
    exact, weights = [each.detach().double().requires_grad_() for each in given], torch.randn(rows, 33)
    ours, theirs = linear(*given), torch.nn.functional.linear(*exact)
    ((ours + theirs) * weights).sum().backward()
    with torch.no_grad():
        pairs = [
            (ours, theirs),
            (linear(*given), theirs),
            *((a.grad, b.grad) for a, b in zip(given, exact, strict=True)),
        ]
    for found, expected in pairs:
        torch.testing.assert_close(found.double(), expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("rows", [0, 1, 5, 32, 700])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.inference_mode()
def test_packed_weights_give_the_product_with_the_newest_weights(rows, dtype):
    torch.manual_seed(rows)
    packed, inputs, bias = PackedWeights(), torch.randn(rows, 70, dtype=dtype), torch.randn(33, dtype=dtype)
    weights = [torch.randn(33, 70, dtype=dtype) for _ in range(2)]
    tolerance = 1e-4 if dtype == torch.float32 else 0.1
    for _ in range(2):
        for weight in weights * 2:
            expected = inputs.double() @ weight.double().T + bias.double()
            torch.testing.assert_close(packed.linear(inputs, weight, bias).double(), expected, rtol=0, atol=tolerance)
        weights[0].normal_()
        packed.forget()


@pytest.mark.skipif(not uses_onednn(torch.ones(1), torch.ones(1)), reason="Only oneDNN packs weights")
@torch.inference_mode()
def test_only_the_weights_that_fit_the_limit_are_copied():
    weights, inputs = [torch.ones(8, 8) for _ in range(3)], torch.ones(1, 8)
    packed = PackedWeights(max_bytes=2 * weights[0].nbytes)
    for _ in range(2):
        packed.forget()
        for weight in weights:
            packed.linear(inputs, weight.fill_(1))
        # A copy does not follow its weight, which shows the ones that have one.
        assert [float(packed.linear(inputs, weight.zero_())[0, 0]) for weight in weights] == [8, 8, 0]
