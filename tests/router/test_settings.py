import pytest

from replica.command.errors import UsageError
from replica.command.options import parse
from router.settings import Settings

MIB = 1 << 20


@pytest.mark.parametrize(
    ("argv", "payload", "buffered"),
    [
        ([], 128, 1024),
        (["--max-payload-size=2GiB"], 2048, 2048),
        (["--max-buffered-size=64MiB"], 64, 64),
        (["--max-payload-size=1MiB", "--max-buffered-size=2MiB"], 1, 2),
    ],
)
def test_a_size_that_was_given_moves_the_default_of_the_other(argv, payload, buffered):
    settings = parse(Settings, argv, "")
    assert (settings.max_payload_size, settings.max_buffered_size) == (payload * MIB, buffered * MIB)


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--max-payload-size=2MiB", "--max-buffered-size=1MiB"], "cannot be over --max-buffered-size"),
        (["--max-payload-size=0"], "--max-payload-size: input should be greater than 0"),
        (["--max-buffered-size=0"], "--max-buffered-size: input should be greater than 0"),
        (["--cors-allowed-origins=app.example"], "'app.example' is not an origin"),
        (["--cors-allowed-origins=https://app.example/chat"], "is not an origin"),
        (["--cors-allowed-origins=https://*.example"], "is not an origin"),
        (["--cors-allowed-origins=https://a.example,https://b.example"], "is not an origin"),
    ],
)
def test_a_value_that_could_never_work_is_refused(argv, message):
    with pytest.raises(UsageError, match=message):
        parse(Settings, argv, "")


def test_origins_are_spelt_as_browsers_send_them():
    given = ["*", "null", "https://App.Example:443/", "http://localhost:80", "http://[::1]:443"]
    origins = parse(Settings, ["--cors-allowed-origins", *given], "").cors_allowed_origins
    assert origins == ["*", "null", "https://app.example", "http://localhost", "http://[::1]:443"]
