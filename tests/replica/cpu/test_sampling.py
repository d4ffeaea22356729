from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

pytestmark = pytest.mark.vllm

CHANCES = [0.5, 0.3, 0.15, 0.05]
NEUTRAL = {
    "temperature": 1,
    "top_p": 1,
    "top_k": 0,
    "min_p": 0,
    "repetition_penalty": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": None,
    "min_tokens": 0,
    "all_stop_token_ids": {0},
    "bad_words_token_ids": None,
    "allowed_token_ids": None,
}


def shares(prompt=(3,), output=(), grammar=None, **params):
    import torch

    from replica.cpu.sampling import choose
    from replica.cpu.sequence import Sequence

    logits, draws = torch.tensor(CHANCES).log(), 1000
    sequences = (
        Sequence([*prompt, *output], len(prompt), [], SimpleNamespace(**NEUTRAL | params, seed=seed))
        for seed in range(draws)
    )
    counts = Counter(choose(logits, sequence, grammar) for sequence in sequences)
    return [counts[token] / draws for token in range(len(CHANCES))]


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, CHANCES),
        ({"temperature": 0}, [1, 0, 0, 0]),
        ({"temperature": 0.5}, [chance**2 for chance in CHANCES]),
        ({"top_k": 2}, [0.5, 0.3, 0, 0]),
        ({"top_p": 0.85}, [0.5, 0.3, 0.15, 0]),
        ({"top_k": 2, "top_p": 0.6}, [1, 0, 0, 0]),
        ({"min_p": 0.5}, [0.5, 0.3, 0, 0]),
        ({"logit_bias": {3: np.log(10).item()}}, [0.5, 0.3, 0.15, 0.5]),
        ({"prompt": [0], "output": [1], "repetition_penalty": 2}, [0.25, 0.09, 0.15, 0.05]),
        ({"prompt": [1], "output": [0, 0], "presence_penalty": np.log(2)}, [0.25, 0.3, 0.15, 0.05]),
        ({"prompt": [1], "output": [0, 0], "frequency_penalty": np.log(2)}, [0.125, 0.3, 0.15, 0.05]),
        ({"output": [1], "min_tokens": 2}, [0, 0.3, 0.15, 0.05]),
        ({"output": [1, 1], "min_tokens": 2}, CHANCES),
        ({"output": [3], "bad_words_token_ids": [[2], [3, 0], [2, 1]]}, [0, 0.3, 0, 0.05]),
        ({"allowed_token_ids": [1, 3]}, [0, 0.3, 0, 0.05]),
        ({"grammar": np.array([0b0110], np.int32)}, [0, 0.3, 0.15, 0]),
    ],
)
def test_each_setting_shapes_the_draw(settings, weights):
    found = shares(**settings)
    assert found == pytest.approx([weight / sum(weights) for weight in weights], abs=0.04)
    assert [share == 0 for share in found] == [weight == 0 for weight in weights]


def test_a_seeded_draw_survives_the_rounding_errors_of_another_batch():
    import torch

    from replica.cpu.sampling import choose
    from replica.cpu.sequence import Sequence

    rng = np.random.default_rng(0)
    logits = torch.from_numpy(rng.normal(size=50_000)).float()
    rounded = logits + torch.linspace(0, 1e-4, len(logits))
    for seed in range(20):
        sequence = Sequence([3], 1, [], SimpleNamespace(**NEUTRAL, seed=seed))
        assert choose(logits, sequence) == choose(rounded, sequence)
