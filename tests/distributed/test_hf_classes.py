"""Each class of `transformers`, with odd settings, through `import`, `train`, `preview` and `export` on four ranks."""

import copy
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForMaskedLM, AutoModelForSeq2SeqLM

from megabpdec.convert.sources import open_model
from megabpdec.model.init import shapes
from tests.convert.helpers import ODD_SETTINGS, make_tokenizer, odd_model, odd_t5, seq2seq_loss
from tests.jobs import PIPELINE_2, TENSOR_2, Trained, command, rare, slow

QUICK, WITH_RARE_SECOND_CASE = ["ultrabert"], ["electra", "deberta-v2", "mpnet"]
ONE_STEP = (
    "model.dropout=0 train.steps=1 train.global_batch=4 train.micro_batch=2 train.precision=fp32 "
    f"train.validate_every=0 optimizer.lr=0 optimizer.clip=0 objective.handover=0 {TENSOR_2} {PIPELINE_2}"
)
KEYS = {
    "all keys": "objective.hide=none decoder.layers=0",
    "hidden keys": "objective.hide=targets decoder.layers=1 decoder.mix=0 parallel.sequence=true",
}


def masked_lm_loss(model, sequences):
    def logits(ids, visible):
        if model.config.model_type != "deberta-v2" or visible.all():
            return model(ids, attention_mask=visible.long()).logits[0]
        # Its own mask would hide queries too. Ours also keeps a hidden token from its neighbours' convolution.
        encoder, is_seen = model.deberta.encoder, visible[:, None].double()
        convolve, middle = encoder.conv.conv.forward, encoder.conv.conv.weight[:, :, 1:2]
        with (
            patch.object(encoder, "get_attention_mask", lambda _: visible[:, None, None]),
            patch.object(
                encoder.conv.conv, "forward", lambda x: convolve(x * is_seen) + F.conv1d(x * (1 - is_seen), middle)
            ),
        ):
            return model(ids).logits[0]

    found = [logits(torch.tensor([each["input_ids"]]), torch.tensor(each["visible"][:1])) for each in sequences]
    return F.cross_entropy(torch.cat(found), torch.tensor([label for each in sequences for label in each["labels"]]))


def loss_and_gradients(model, loss_of, sequences, folder):
    """In float64. The gradients are saved as if they were a model's weights, and so can be read by our names."""
    model = copy.deepcopy(model).double().requires_grad_()
    loss = loss_of(model, sequences)
    loss.backward()
    for parameter in model.parameters():
        parameter.data = parameter.grad
    model.float().save_pretrained(folder)
    gradients = open_model(str(folder))
    return loss.item(), {name: gradients.read(name) for name in shapes(gradients.architecture)}


def assert_same_step(source, loss_of, sequences, settings, folder):
    loss, gradients = loss_and_gradients(source, loss_of, sequences, folder.with_name("gradients"))
    run = Trained(folder, command("train", *settings, ranks=4))
    difference = abs(run.column("loss")[0] - loss)
    print(f"{source.config.model_type}, {folder.name}: the loss is {difference:.1e} from transformers'")
    assert run.column("loss") == pytest.approx([loss], abs=1e-5)
    first_moments = run.tensors("exp_avg")  # after one step, a tenth of the gradients
    torch.testing.assert_close({name: 10 * first_moments[name] for name in gradients}, gradients, rtol=1e-3, atol=1e-5)


def exported(kind, source, folder):
    command("export", folder, "--output", folder.with_name("exported")).check()
    model = kind.from_pretrained(folder.with_name("exported"))
    assert type(model) is type(source)
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)
    return model


def cases():
    for name in ODD_SETTINGS:
        if name in WITH_RARE_SECOND_CASE:
            yield from (slow(name, ["all keys"]), rare(name, ["hidden keys"]))
        else:
            yield pytest.param(name, [*KEYS]) if name in QUICK else slow(name, [*KEYS])


@pytest.mark.parametrize(
    ("model_type", "keys"), [*cases()], ids=lambda value: "+".join(value) if type(value) is list else None
)
def test_the_loss_gradients_and_export_are_those_of_transformers(manual, tmp_path, model_type, keys):
    source, data, length = odd_model(model_type), manual, 64
    if model_type == "mpnet":  # it needs the padding id 1, and its last bucket begins at the distance 91
        data, length = tmp_path, 160
        make_tokenizer(manual, "bpe", 400, data / "tokenizer")
        command(
            "preprocess", manual / "text.jsonl", "--tokenizer", data / "tokenizer", "--output", data / "all"
        ).check()
    source.save_pretrained(tmp_path / "source")
    command("import", tmp_path / "source", "--tokenizer", data / "tokenizer", "--output", tmp_path / "start").check()

    for case in keys:
        folder = tmp_path / case.split()[0]
        paths = [f"data.train={data}/all", f"model.init_from={tmp_path}/start", f"run.dir={folder}"]
        settings = ["continue", *paths, *ONE_STEP.split(), f"data.seq_len={length}", *KEYS[case].split()]
        sequences = command("preview", *settings, "--json").json()
        assert max(len(each["input_ids"]) for each in sequences) > length - 20, "windows and buckets must matter"
        assert all(all(each["visible"][0]) for each in sequences) == (case == "all keys")
        assert_same_step(source, masked_lm_loss, sequences, settings, folder)

    ids = torch.tensor([sequences[0]["input_ids"]])
    assert torch.equal(exported(AutoModelForMaskedLM, source, folder)(ids).logits, source(ids).logits)


@pytest.mark.parametrize(("version", "sequence_parallel"), [slow("1.0", False), rare("1.1", True)])
def test_so_are_those_of_a_whole_t5(gapped, tmp_path, version, sequence_parallel):
    source, folder = odd_t5(version), tmp_path / "run"
    source.save_pretrained(tmp_path / "source")
    paths = [
        *(each for each in gapped.settings if each.startswith("data.train=")),
        f"model.init_from={tmp_path}/source",
        f"run.dir={folder}",
    ]
    settings = ["continue-t5", *paths, *ONE_STEP.split(), "data.seq_len=64", "objective.rate=0.3"]
    settings.append(f"parallel.sequence={sequence_parallel}")
    sequences = command("preview", *settings, "--json").json()
    assert max(len(each["decoder_labels"]) for each in sequences) > 2 * 8, "the decoder's buckets must matter"
    assert_same_step(source, seq2seq_loss, sequences, settings, folder)
    # A resumed run must still have the model's depth, and not the preset's.
    command(
        "train", *settings, "train.steps=2", "parallel.tensor=1", "parallel.pipeline=1", "parallel.sequence=false"
    ).check()

    ids = torch.tensor([sequences[0]["input_ids"]])
    found = exported(AutoModelForSeq2SeqLM, source, folder)(ids, labels=ids).logits
    assert torch.equal(found, source(ids, labels=ids).logits)
