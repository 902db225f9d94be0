"""The `generation` check from the command line."""

import pytest
from targets.target_fixtures import write

ENGINE = """
    import numpy as np

    LOGITS = np.random.RandomState(0).normal(0, 2, 200).astype("float32")

    def target(sound=True, without=None, settings=None):
        def generate(prompt):
            order = np.argsort(-LOGITS)
            kept = order[:5] if sound else np.flatnonzero(order < 5)
            weights = np.exp(LOGITS[kept].astype(float))
            return prompt + np.random.choice(kept, 20, p=weights / weights.sum()).tolist()

        def logits(ids):
            return np.broadcast_to(LOGITS, tuple(ids.shape) + LOGITS.shape)

        parts = dict(model=logits, prompt=[7], generate=generate, settings=settings or dict(top_k=5))
        return {key: value for key, value in parts.items() if key != without}
"""


def test_a_target_with_a_prompt_and_no_inputs_has_its_decoding_checked(command):
    write("engine.py", ENGINE)
    sound = command("check", "engine.py:target", "--json")
    assert (sound.code, [check["name"] for check in sound.report["checks"]]) == (0, ["generation"])
    assert any("Only generation" in note for note in sound.report["notes"])
    faulty = command("check", "engine.py:target,sound=false", "--json")
    (finding,) = faulty.report["findings"]
    assert (faulty.code, finding["kind"], finding["confirmed"]) == (1, "argsort-as-rank", True)
    assert finding["source"].startswith("engine.py:")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["engine.py:target,without=prompt"], "no 'prompt'"),
        (["engine.py:target,without=generate"], "no generate method"),
        (["engine.py:target,settings=5"], "no dict"),
        (["engine.py:target", "--checks", "repeat,generation"], "give inputs too"),
    ],
)
def test_a_mistaken_target_is_refused(command, arguments, words):
    write("engine.py", ENGINE)
    outcome = command("check", *arguments)
    assert outcome.code == 2
    assert words in " ".join(outcome.err.split())


@pytest.mark.parametrize("architecture", ["GPT2LMHeadModel", "WhisperForConditionalGeneration"])
def test_a_saved_model_is_decoded_from_its_made_inputs(command, save_tiny, architecture):
    outcome = command("check", save_tiny(architecture), "--checks", "generation", "--json")
    assert outcome.code == 0, outcome.out
    assert "match a full pass" in outcome.report["checks"][0]["reason"]
