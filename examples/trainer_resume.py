"""Does transformers' Trainer resume exactly? Run it with `python examples/trainer_resume.py`.

The Trainer owns its loop, so it runs in a greenlet that pauses before each step.
"""

import shutil
import tempfile
from pathlib import Path

import torch
import transformers
from greenlet import greenlet

import stillsame


class Pause(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        greenlet.getcurrent().parent.switch(state.log_history[-1]["loss"] if state.log_history else None)


def check_trainer(folder, **settings):
    def setup():
        transformers.set_seed(0)
        config = transformers.GPT2Config(
            vocab_size=50, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
        )
        model = transformers.GPT2LMHeadModel(config)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
        scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 2, 20)
        output = Path(tempfile.mkdtemp(dir=folder))
        arguments = transformers.TrainingArguments(
            output,
            max_steps=20,
            save_steps=1,
            save_total_limit=1,
            logging_steps=1,
            use_cpu=True,
            disable_tqdm=True,
            **settings,
        )
        data = [{"input_ids": row, "labels": row} for row in torch.randint(50, (64, 12))]
        trainer = transformers.Trainer(
            model, arguments, train_dataset=data, optimizers=(optimizer, scheduler), callbacks=[Pause]
        )
        trainer.remove_callback(transformers.PrinterCallback)
        return {
            "model": model,
            "optimizer": optimizer,
            "scheduler": scheduler,
            "loop": greenlet(trainer.train),
            "output": lambda: output,
        }

    def step(state):
        if not state["loop"]:
            state["loop"].switch()
        return state["loop"].switch()

    def save(state, path):
        shutil.copytree(next(state["output"]().glob("checkpoint-*")), path)

    def load(state, path):
        state["loop"].switch(resume_from_checkpoint=str(path))

    return stillsame.check_resume(setup, step, save=save, load=load, steps=4)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(check_trainer(folder), check_trainer(folder, save_only_model=True), sep="\n\n")
