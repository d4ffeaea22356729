import pytest

from replica import cpu
from replica.cpu.support import unsupported_model


def test_the_plugin_is_inert_unless_asked_for(monkeypatch):
    monkeypatch.delenv(cpu.ENGINE, raising=False)
    assert cpu.register() is None
    monkeypatch.setenv(cpu.ENGINE, "1")
    assert cpu.register() == "replica.cpu.platform.CpuPlatform"


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"model_type": "gpt2"}, "its type is gpt2"),
        ({"quantization_config": {"quant_method": "fp8"}}, "it is quantized"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "it scales its positions"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "it scales its positions"),
        ({"attention_bias": True}, "it has biases"),
    ],
)
def test_a_model_that_we_would_get_wrong_is_refused(config, reason):
    plain = {"model_type": "llama", "rope_scaling": None, "rope_parameters": {"rope_type": "default"}}
    assert unsupported_model("m", plain) is None
    assert reason in unsupported_model("m", plain | config)
