"""Image processors, feature extractors, pooling and label names."""

import numpy as np
import pytest
import transformers
from stages.saved_models import places, statuses

import stillsame
from stillsame.portable.stages.media import Audio
from stillsame.stages.arrays import within_rounding

PROCESSOR = "preprocessor_config.json"


@pytest.mark.parametrize(
    ("change", "setting"),
    [
        ({"image_mean": [0.5] * 3}, "image_mean"),
        ({"resample": 3}, "resample"),
        ({"do_rescale": False}, "do_rescale"),
    ],
)
def test_an_image_processors_setting_is_named_with_its_effect(image_model, edited, change, setting):
    report = stillsame.compare(image_model, edited(image_model, {PROCESSOR: change}))
    assert places(report) == [(f"preprocessing.{setting}", True)]
    assert report.findings[0].evidence["predictions"]["kl"] > 0
    assert ("the bicubic filter and not the bilinear one" in str(report)) == (setting == "resample")
    assert statuses(report)["outputs"] == "identical"


def test_another_way_to_the_same_pixels_is_rounding(image_model, edited):
    mean, deviation = ([255 * x for x in values] for values in ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))
    copy = edited(image_model, {PROCESSOR: {"do_rescale": False, "image_mean": mean, "image_std": deviation}})
    report = stillsame.compare(image_model, copy)
    assert (report.verdict, statuses(report)["preprocessing"]) == ("same", "rounding")


def test_swapped_labels(image_model, edited):
    copy = edited(image_model, {"config.json": {"id2label": {"0": "dog", "1": "cat", "2": "eel"}}})
    report = stillsame.compare(image_model, copy)
    assert places(report) == [("postprocessing.id2label", True)]
    assert "2 of 3 labels changed" in str(report)


@pytest.mark.parametrize(
    "change", [{"do_normalize": False}, {"sampling_rate": 8000}, {"padding_side": "left"}]
)
def test_a_feature_extractors_setting_is_named(speech_model, edited, change):
    report = stillsame.compare(
        speech_model, edited(speech_model, {PROCESSOR: change}), checks="preprocessing"
    )
    assert places(report) == [(f"preprocessing.{name}", True) for name in change]


def test_a_copy_of_a_speech_model_is_the_same(speech_model, edited):
    report = stillsame.compare(speech_model, edited(speech_model), checks=["preprocessing", "postprocessing"])
    assert set(statuses(report).values()) == {"identical"}


def test_two_implementations_of_a_spectrogram_differ_by_rounding_and_dither_is_more():
    class InNumpy(transformers.WhisperFeatureExtractor):
        def _torch_extract_fbank_features(self, waveform, device="cpu"):
            return self._np_extract_fbank_features(np.asarray(waveform), device)

    extractors = (
        transformers.WhisperFeatureExtractor(chunk_length=2),
        InNumpy(chunk_length=2),
        transformers.WhisperFeatureExtractor(chunk_length=2, dither=1e-4),
    )
    in_torch, in_numpy, dithered = (Audio(extractor).ask_clip(1.3, None) for extractor in extractors)
    assert in_torch != in_numpy
    assert within_rounding(in_torch, in_numpy)
    assert not within_rounding(in_torch, dithered)


def test_a_vision_language_model_gets_pictures(vision_language_model, edited):
    def another_mean(saved):
        saved["image_processor"]["image_mean"] = [0.1] * 3

    assert stillsame.compare(vision_language_model, edited(vision_language_model)).verdict == "same"
    report = stillsame.compare(
        vision_language_model, edited(vision_language_model, {"processor_config.json": another_mean})
    )
    assert places(report) == [("preprocessing.image_mean", True)]
    assert report.findings[0].evidence["predictions"]["kl"] > 0

    fewer_tokens = edited(
        vision_language_model, {"processor_config.json": {"num_additional_image_tokens": 0}}
    )
    report = stillsame.compare(vision_language_model, fewer_tokens, checks="preprocessing")
    assert places(report) == [("preprocessing.processor.num_additional_image_tokens", True)]


def test_a_picture_reaches_the_vision_tower(vision_language_model, edited):
    def another_epsilon(saved):
        saved["vision_config"]["layer_norm_eps"] = 0.1

    report = stillsame.compare(
        vision_language_model, edited(vision_language_model, {"config.json": another_epsilon})
    )
    assert "vision_tower" in report.findings[0].where
    assert "text alone" not in str(report)


@pytest.mark.parametrize(
    ("file", "change", "where"),
    [
        (
            "1_Pooling/config.json",
            {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False},
            "postprocessing.pooling_mode",
        ),
        ("modules.json", list.pop, "postprocessing.normalize"),
        ("config_sentence_transformers.json", {"prompts": {"query": "find: "}}, "postprocessing.prompts"),
    ],
)
def test_an_embedding_models_last_steps_are_one_finding(embedding_model, edited, file, change, where):
    pytest.importorskip("sentence_transformers")
    report = stillsame.compare(embedding_model, edited(embedding_model, {file: change}))
    assert places(report) == [(where, True)]
    assert report.findings[0].evidence.keys() & {"cosine", "effect"}
    assert statuses(report)["outputs"] == "identical"


def test_an_embedding_models_own_length_limit_counts(embedding_model, edited):
    pytest.importorskip("sentence_transformers")
    assert stillsame.compare(embedding_model, edited(embedding_model)).verdict == "same"
    copy = edited(embedding_model, {"sentence_bert_config.json": {"max_seq_length": 40}})
    assert places(stillsame.compare(embedding_model, copy, checks="tokenizer")) == [
        ("tokenizer.model_max_length", True)
    ]
