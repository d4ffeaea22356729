import random

import pytest

from tests.support.vllm import MODEL

pytestmark = pytest.mark.vllm

BLOCK = 4
TEXT = "The quick brown fox jumps over the lazy dog, and then it runs back to the forest, where"


@pytest.fixture(scope="module")
def prompt():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(MODEL).encode(TEXT)


def llama(reference, dtype):
    from replica.cpu.llama import Llama, load_weights

    model = Llama(reference.config, load_weights(MODEL, None), dtype)
    model.allocate(32, BLOCK)
    return model


def test_greedy_output_equals_transformers_with_chunks_shared_blocks_and_batches(reference, prompt):
    import torch

    from replica.cpu.sequence import Sequence

    prompts, new = [prompt, prompt[:8] + prompt[:3]], 12
    blocks = random.Random(0).sample(range(32), 32)
    first = Sequence(list(prompts[0]), len(prompts[0]), blocks[:16], None)
    # It hits two blocks that the first fills in the same step.
    second = Sequence(list(prompts[1]), len(prompts[1]), blocks[:2] + blocks[16:], None, end=8)
    model = llama(reference, torch.float32)
    while batch := [each for each in (second, first) if len(each.output) < new]:
        for each in batch:
            each.start, each.end = each.end, min(each.end + 9, len(each.tokens))
        for each, logits in zip(batch, model.forward(batch), strict=True):
            if each.wants_token:
                each.tokens.append(int(logits.argmax()))

    for tokens, sequence in zip(prompts, (first, second), strict=True):
        expected = reference.generate(torch.tensor([tokens]), max_new_tokens=new, do_sample=False)[0].tolist()
        assert sequence.tokens[: len(expected)] == expected


def test_bfloat16_is_close(reference, prompt):
    import torch

    from replica.cpu.sequence import Sequence

    model = llama(reference, torch.bfloat16)
    with torch.inference_mode():
        expected = reference(torch.tensor([prompt])).logits[0].softmax(1)
        for start, end in ((0, 9), (9, 14), (14, 15)):
            logits = model.forward([Sequence(prompt, len(prompt), list(range(32)), None, start, end)])
            assert (logits[0].softmax(0) - expected[end - 1]).abs().max() < 0.1
