import pytest

from capacity import config
from capacity.errors import ConfigError

ARRAY = "tests.config.plugins.Array"


def one_backend(options="", *, default="", rest="", driver=ARRAY):
    """`default` is line 3. If that is all of it, `options` begins on line 6."""
    return f"[DEFAULT]\nenabled_backends = fast\n{default}\n[fast]\nvolume_driver = {driver}\n{options}\n{rest}\n"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "capacity.conf"


@pytest.fixture
def load(path):
    def load(text):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return config.load(path)

    return load


@pytest.fixture
def refusal(load, path):
    """The message for a bad file, less the file's name, with which it must begin."""

    def refusal(text):
        with pytest.raises(ConfigError) as caught:
            load(text)
        message = str(caught.value)
        assert message.startswith(str(path))
        assert "\n" not in message
        return message.removeprefix(str(path)).lstrip(",: ")

    return refusal
