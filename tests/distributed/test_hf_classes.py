"""Each class of `transformers`, with odd settings, through `import`, `train`, `preview` and `export` on four ranks."""

import copy

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForMaskedLM

from megabpdec.convert.sources import open_model
from tests.convert.helpers import ODD_SETTINGS, odd_model
from tests.jobs import PIPELINE_2, TENSOR_2, Trained, command, slow

QUICK = ["ultrabert"]
ONE_STEP = (
    "data.seq_len=64 model.dropout=0 train.steps=1 train.global_batch=4 train.micro_batch=2 train.precision=fp32 "
    f"train.validate_every=0 optimizer.lr=0 optimizer.clip=0 objective.handover=0 {TENSOR_2} {PIPELINE_2}"
)
KEYS = {
    "all keys": "objective.hide=none decoder.layers=0",
    "hidden keys": "objective.hide=targets decoder.layers=1 decoder.mix=0 parallel.sequence=true",
}


def loss_and_gradients(model, sequences, folder):
    """In float64. The gradients are saved as if they were a model's weights, and so can be read by our names."""
    model = copy.deepcopy(model).double().requires_grad_()
    logits = [
        model(torch.tensor([each["input_ids"]]), attention_mask=torch.tensor(each["visible"][:1])).logits[0]
        for each in sequences
    ]
    loss = F.cross_entropy(torch.cat(logits), torch.tensor([label for each in sequences for label in each["labels"]]))
    loss.backward()
    for parameter in model.parameters():
        parameter.data = parameter.grad
    model.float().save_pretrained(folder)
    gradients = open_model(str(folder))
    return loss.item(), {name: gradients.read(name) for name in gradients.encoder_names()}


@pytest.mark.parametrize("model_type", [name if name in QUICK else slow(name) for name in ODD_SETTINGS])
def test_the_loss_gradients_and_export_are_those_of_transformers(manual, tmp_path, model_type):
    source = odd_model(model_type)
    source.save_pretrained(tmp_path / "source")
    command("import", tmp_path / "source", "--tokenizer", manual / "tokenizer", "--output", tmp_path / "start").check()

    for case, keys in KEYS.items():
        folder = tmp_path / case.split()[0]
        paths = [f"data.train={manual}/all", f"model.init_from={tmp_path}/start", f"run.dir={folder}"]
        settings = ["continue", *paths, *ONE_STEP.split(), *keys.split()]
        sequences = command("preview", *settings, "--json").json()
        assert max(len(each["input_ids"]) for each in sequences) > 44, "windows must matter"
        assert all(all(each["visible"][0]) for each in sequences) == (case == "all keys")
        loss, gradients = loss_and_gradients(source, sequences, tmp_path / "gradients")

        run = Trained(folder, command("train", *settings, ranks=4))
        print(f"{model_type}, {case}: the loss is {abs(run.column('loss')[0] - loss):.1e} from transformers'")
        assert run.column("loss") == pytest.approx([loss], abs=1e-5)
        first_moments = run.tensors("exp_avg")  # after one step, a tenth of the gradients
        torch.testing.assert_close(
            {name: 10 * first_moments[name] for name in gradients}, gradients, rtol=1e-3, atol=1e-5
        )

    command("export", folder, "--output", tmp_path / "exported").check()
    exported = AutoModelForMaskedLM.from_pretrained(tmp_path / "exported")
    assert type(exported) is type(source)
    torch.testing.assert_close(exported.state_dict(), source.state_dict(), rtol=0, atol=0)
    ids = torch.tensor([sequences[0]["input_ids"]])
    assert torch.equal(exported(ids).logits, source(ids).logits)
