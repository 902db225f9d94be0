import atexit
import os

from stillsame.core.drafts import temporary_folder


def test_a_folder_goes_with_all_that_is_in_it(tmp_path):
    with temporary_folder(tmp_path) as folder:
        (folder / "checkpoint").touch(0o400)
    assert not list(tmp_path.iterdir())


def test_a_file_that_cannot_be_removed_yet_goes_at_exit(tmp_path, monkeypatch):
    def refuse(path, **_):  # as Windows does with a file that is mapped
        raise PermissionError(13, "The file is being used by another process", path)

    at_exit = []
    with monkeypatch.context() as patch:
        patch.setattr(atexit, "register", lambda *call, **options: at_exit.append((call, options)))
        with temporary_folder(tmp_path) as folder:
            (folder / "checkpoint").touch()
            patch.setattr(os, "unlink", refuse)
    assert (folder / "checkpoint").exists()
    (remove, *arguments), options = at_exit[-1]
    remove(*arguments, **options)
    assert not folder.exists()
