"""Teachers that `transformers` builds and saves, and a mixture to distil."""

from tests.convert.helpers import odd_model

# UltraBERT's recipe, with rates and shares that leave targets for both heads in a toy batch.
TWO_HEADS = (
    "objective.mixture={low:\t{kind:\tmlm,rate:\t0.2,share:\t3,head:\tlow},"
    "high:\t{kind:\tmlm,rate:\t0.5,head:\thigh,distill:\tfalse}} objective.export_head=low"
)


def save_teacher(folder, tokenizer, model_type="modernbert", **settings):
    """A random model with three padding rows. Its width and depth differ from the toy student's."""
    model = odd_model(model_type, **{"hidden_size": 48, "num_attention_heads": 2} | settings)
    model.save_pretrained(folder)
    if tokenizer:
        tokenizer.save(folder)
    return model
