import families
import pytest

from data_utils.tokenization.chat_format import ChatFormat
from training.objectives.negatives import Negatives


@pytest.mark.parametrize("name", ["cohere2", "inkling", "gptoss", "qwen3"])
def test_a_negative_has_the_templates_tokens_around_it_as_a_real_answer_has(name, encode):
    tokenizer = families.tokenizer_with(name)
    answers = {"chosen": "red cat and blue dog.", "rejected": "green bird in a tree."}
    rows = list(encode([{"prompt": f"red {at}", **answers} for at in range(12)], tokenizer, 2, 2048))
    own = tokenizer.decode(rows[0]["chosen"][rows[0]["prompt_length"] :])
    opening, closing = own.split(answers["chosen"])
    for row in Negatives(ChatFormat(tokenizer), 2048, 0, None).added_to(rows, 0):
        texts = [tokenizer.decode(ids[row["prompt_length"] :]) for ids in row["negatives"]]
        assert texts[0] == opening + closing
        assert all(text.startswith(opening) and text.endswith(closing) for text in texts)
        assert not [text for text in texts if "<" in text.removeprefix(opening).removesuffix(closing)]
