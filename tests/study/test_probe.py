import pytest
import torch
import torch.nn.functional as F
import transformers

from megabpdec.study.scoring import ProbeHead, evaluate_head, fit_head, probe_samples, target_features
from megabpdec.study.spec import ProbeSettings
from megabpdec.study.study_dir import ProbePlan


@pytest.fixture(scope="module")
def samples(manual, tokenizer):
    data = {"train": str(manual / "all"), "split": [9, 1], "seq_len": 32}
    return probe_samples(ProbePlan(data=data, settings=ProbeSettings(rows=200, valid_rows=6)), tokenizer)


def test_only_ordinary_tokens_are_masked(samples, tokenizer):
    train, valid = samples
    assert torch.equal(train.ids == tokenizer.id_of("mask_token"), train.is_target)
    assert not set(train.labels.tolist()) & tokenizer.special_ids and len(valid.ids) == 6
    assert train.is_target.sum() / train.is_token.sum() == pytest.approx(0.14, abs=0.02)


def test_deberta_hides_masks_as_bert_does(samples, tokenizer):
    """With absolute positions and no relative ones, the two compute the same."""
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    sizes |= {"vocab_size": tokenizer.vocab_size, "type_vocab_size": 2, "layer_norm_eps": 1e-7}
    torch.manual_seed(0)
    deberta = transformers.DebertaV2Model(transformers.DebertaV2Config(initializer_range=0.5, **sizes)).eval()
    bert = transformers.BertModel(transformers.BertConfig(**sizes), add_pooling_layer=False).eval()
    bert.load_state_dict({name.replace("_proj", ""): value for name, value in deberta.state_dict().items()})
    found, expected = (target_features(each, samples[1], hide_masks=True) for each in (deberta, bert))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_a_hidden_mask_is_as_good_as_absent(samples, tokenizer):
    """Without positions, and with one layer, a target's output then depends only on the unmasked tokens."""
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=tokenizer.vocab_size, initializer_range=0.5, **sizes)
    encoder, valid = transformers.BertModel(config).eval().requires_grad_(False), samples[1]
    encoder.embeddings.position_embeddings.weight.zero_()
    expected = []
    for ids, is_token, is_target in zip(*valid[:3], strict=True):
        alone = torch.cat([torch.tensor([tokenizer.id_of("mask_token")]), ids[is_token & ~is_target]])[None]
        output = encoder(alone, attention_mask=(torch.arange(alone.shape[1]) > 0).long()[None]).last_hidden_state
        expected += [output[0, 0]] * int(is_target.sum())
    torch.testing.assert_close(
        target_features(encoder, valid, hide_masks=True), torch.stack(expected), atol=1e-4, rtol=0
    )
    assert (target_features(encoder, valid, hide_masks=False) - torch.stack(expected)).abs().max() > 0.05


@pytest.mark.parametrize("is_telling", [True, False])
def test_the_head_finds_what_the_features_hold_and_no_more(is_telling):
    torch.manual_seed(1)
    embeddings, frequencies = 0.3 * torch.randn(12, 16), torch.arange(1.0, 13) / 78
    labels = torch.multinomial(frequencies, 6000, replacement=True)
    inputs = torch.randn(12, 20)[labels] if is_telling else torch.randn(6000, 20)
    before, head = embeddings.clone(), ProbeHead(20, embeddings, labels[:5000])
    fit_head(head, inputs[:5000], labels[:5000], ProbeSettings(epochs=6, lr=0.02))
    loss, accuracy = evaluate_head(head, inputs[5000:], labels[5000:])
    assert loss == pytest.approx(F.cross_entropy(head(inputs[5000:]), labels[5000:]).item(), rel=1e-4)
    if is_telling:
        assert loss < 0.2 and accuracy == 100
    else:
        assert loss == pytest.approx(-(frequencies * frequencies.log()).sum().item(), abs=0.08)
    assert torch.equal(embeddings, before)
