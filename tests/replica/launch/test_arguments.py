import pytest

from replica.command.errors import UsageError
from replica.launch.arguments import VllmArguments


@pytest.mark.parametrize(
    "words",
    [
        "--tensor-parallel-size 2",
        "--tensor-parallel-size=2",
        "--tensor_parallel_size 2",
        "--tensor-parallel 2",
        "-tp 2",
        "-tp=2",
        "-tp 4 --seed -1 -O3 --tensor-parallel-size 2",
    ],
)
def test_each_spelling_of_a_flag(words):
    arguments = VllmArguments(words.split())
    assert arguments.count("--tensor-parallel-size") == 2
    assert arguments.words() == words.split()


def test_the_command_line_wins_over_vllms_config_file(tmp_path):
    path = tmp_path / "vllm.yaml"
    path.write_text(
        "tensor_parallel_size: 2\nblock-size: 32\nenforce-eager: false\napi-key: [a, b]\nx: {k: 1}"
    )
    arguments = VllmArguments(["--config", str(path), "--block-size", "64"])
    assert (arguments.count("--tensor-parallel-size"), arguments.text("--block-size")) == (2, "64")
    assert (arguments.values("--api-key"), arguments.json("--x")) == (["a", "b"], {"k": 1})
    assert "--enforce-eager" in arguments
    assert "--seed" not in arguments


def test_dotted_flags_make_an_object():
    arguments = VllmArguments(["--some_config.a_b.c", "1", "--some-config.d=text", "--other"])
    assert arguments.json("--some-config") == {"a_b": {"c": 1}, "d": "text"}
    assert arguments.words(without="--some-config") == ["--other"]


@pytest.mark.parametrize("words", [["-tp"], ["-tp", "two"], ["-tp", "0"]])
def test_a_bad_count_is_named(words):
    with pytest.raises(UsageError, match="--tensor-parallel-size takes a whole number"):
        VllmArguments(words).count("--tensor-parallel-size")


def test_a_model_after_the_dashes_is_named():
    with pytest.raises(UsageError, match="the model goes before --"):
        VllmArguments(["org/model"])
