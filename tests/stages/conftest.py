import itertools

import pytest

pytest.importorskip("transformers")

from stages import saved_models


def _saved(build):
    @pytest.fixture(scope="session", name=build.__name__)
    def fixture(tmp_path_factory):
        return build(tmp_path_factory.mktemp(build.__name__))

    return fixture


language_model = _saved(saved_models.language_model)
embedding_model = _saved(saved_models.embedding_model)
image_model = _saved(saved_models.image_model)
speech_model = _saved(saved_models.speech_model)
vision_language_model = _saved(saved_models.vision_language_model)


@pytest.fixture
def edited(tmp_path):
    numbers = itertools.count()
    return lambda folder, files=None: saved_models.edited(folder, tmp_path / f"copy{next(numbers)}", files)
