"""Complete models give the same results under a limit that forces repairs."""

import pytest
import torch
import transformers

import bigsafe

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


def collect_repaired_ops(run_model, limit, events):
    expected = run_model()
    assert events == []
    with bigsafe.override(limit=limit):
        torch.testing.assert_close(run_model(), expected, rtol=1e-3, atol=1e-4)
    return " ".join({event.op for event in events})


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_gpt2(attention, events):
    config = transformers.GPT2Config(attn_implementation=attention)
    model = transformers.GPT2LMHeadModel(config).to(DEVICE).eval()
    tokens = torch.randint(config.vocab_size, (2, 96), device=DEVICE)
    with torch.inference_mode():
        ops = collect_repaired_ops(lambda: model(tokens, labels=tokens)[:2], 2**17, events)
    for name in ("index_select", "layer_norm", "addmm", "log_softmax", "nll_loss"):
        assert name in ops
    assert ("bmm" if attention == "eager" else "attention") in ops


@pytest.mark.parametrize("batch_size", [1, 3])
def test_resnet18(batch_size, events):
    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "num_labels": 1000}
    config = transformers.ResNetConfig(layer_type="basic", **sizes)
    model = transformers.ResNetForImageClassification(config).to(DEVICE).eval()
    assert model.num_parameters() == 11_689_512
    images = torch.randn(batch_size, 3, 224, 224, device=DEVICE)
    with torch.no_grad():
        ops = collect_repaired_ops(lambda: model(images).logits, 2**16, events)
    for name in ("convolution", "batch_norm", "max_pool2d", "addmm"):
        assert name in ops


def test_training_step_of_a_transformer(events):
    def run_step():
        torch.manual_seed(0)
        layer = torch.nn.TransformerEncoderLayer(32, 4, 64, dropout=0, batch_first=True)
        model = torch.nn.Sequential(torch.nn.Embedding(1200, 32), layer, torch.nn.Linear(32, 1200))
        optimizer = torch.optim.SGD(model.to(DEVICE).parameters(), lr=0.1, momentum=0.9)
        tokens = torch.randint(1200, (6, 20), device=DEVICE)
        loss = torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        return loss, [(weight, weight.grad) for weight in model.parameters()]

    assert collect_repaired_ops(run_step, 1000, events).count("backward") >= 5
