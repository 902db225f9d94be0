"""A sentiment classifier with a LoRA adapter, before and after merging. docs/tutorial.md follows its bug.

usage: python examples/lora_merge.py
       stillsame compare examples/lora_merge.py:adapted examples/lora_merge.py:merged
"""

import peft
import torch
import transformers

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
REVIEWS = ["A warm and funny film.", "It is long, but it has its moments.", "Not bad, not great."]


def adapted():
    torch.manual_seed(0)
    base = transformers.AutoModelForSequenceClassification.from_pretrained(NAME)
    config = peft.LoraConfig(r=4, lora_alpha=16, lora_bias=True, target_modules=["q_lin", "v_lin"])
    model = peft.get_peft_model(base, config)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.02)  # stands in for fine-tuning
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    return model.eval(), dict(tokenizer(REVIEWS, padding=True, return_tensors="pt"))


def merged():
    model, inputs = adapted()
    return model.merge_and_unload(), inputs


if __name__ == "__main__":
    for build in (adapted, merged):
        model, inputs = build()
        positive = model(**inputs).logits.softmax(-1)[:, 1].tolist()
        print(f"{build.__name__:8}", *(f"{share:.3f}" for share in positive))
