import logging

import pytest
from msgspec.structs import replace

from nbmilter.config.learning import ModelSettings
from nbmilter.errors import UnavailableError
from nbmilter.storage.model_file import load_model
from nbmilter.training.trainer_process import TrainerProcess
from tests.support.training import generate_messages, submit_messages

pytestmark = pytest.mark.slow


def test_trainer_writes_model_and_forwards_log(store_settings, store, caplog):
    caplog.set_level(logging.INFO, "nbmilter")
    submit_messages(store, generate_messages("ham", 2), "ham")
    TrainerProcess(store_settings).wait()
    assert load_model(store_settings.model_path).ham_count == 2
    assert "fitted a model to 2 ham lessons" in caplog.text


def test_trainer_failure_raises_its_error_message(store_settings, tmp_path):
    settings = replace(store_settings, model=ModelSettings(word_list=tmp_path / "missing"))
    with pytest.raises(UnavailableError, match=r"word list .*missing can't be read"):
        TrainerProcess(settings).wait()


def test_killed_trainer_raises_with_signal_number(store_settings):
    trainer = TrainerProcess(store_settings)
    trainer.kill()
    with pytest.raises(UnavailableError, match="killed by signal 9"):
        trainer.wait()
