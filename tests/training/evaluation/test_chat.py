import io
from unittest import mock

import pytest
import torch
import transformers

from data_utils.tokenization.chat_format import ChatFormat
from training.cli import main
from training.evaluation.chat import TextStream
from training.models.wrappers import LanguageModel

GREEDY = ["--temperature", "0", "--max_answer_seq_len", "6"]


@pytest.fixture
def chat(model_folder, monkeypatch, capsys):
    def call(layout, typed, *arguments, terminal=False, status=0):
        folder, stdin = model_folder(layout), io.TextIOWrapper(io.BytesIO(typed), encoding="utf-8")
        stdin.isatty = lambda: terminal
        monkeypatch.setattr("sys.stdin", stdin)
        capsys.readouterr()
        assert main(["chat", folder, *arguments]) == status
        return capsys.readouterr()

    return call


@pytest.fixture
def saying(tokenizer_of, monkeypatch):
    """Scripts the model's answers, where None is a Ctrl-C. Returns the prompts that the model gets."""

    def script(*pieces):
        tokenizer, prompts = tokenizer_of("qwen2"), []

        def generate(_, input_ids, streamer, **options):
            prompts.append(tokenizer.decode(input_ids[0]))
            streamer.put(input_ids)
            for piece in (*pieces, "<|im_end|>"):
                if piece is None:
                    raise KeyboardInterrupt
                for token in tokenizer.encode(piece):
                    streamer.put(torch.tensor([token]))
            streamer.end()

        monkeypatch.setattr(LanguageModel, "generate", generate)
        return prompts

    return script


@pytest.mark.parametrize("layout", ["qwen2", "opt"])
def test_a_piped_conversation_equals_plain_transformers(layout, chat, model_folder, tokenizer_of):
    with mock.patch("training.evaluation.chat.harmless", str):
        out, err = chat(layout, b"red cat\r\n\nblue dog", *GREEDY)
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(model_folder(layout)), tokenizer_of(layout)
    turns, tokenizer.chat_template = [], ChatFormat(tokenizer).template.source
    for message in ("red cat", "blue dog"):
        turns.append({"role": "user", "content": message})
        inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=6)[0, inputs["input_ids"].shape[1] :]
        text = tokenizer.decode(ids, skip_special_tokens=True).removeprefix(" ").rstrip("\ufffd")
        turns.append({"role": "assistant", "content": text})
    assert out == "".join(turn["content"] + "\n" for turn in turns[1::2])
    assert err.count("cut off after 6 tokens") == 2


@pytest.mark.parametrize("layout", ["gpt2", "llama"])
def test_text_is_shown_as_it_comes_and_only_in_whole_characters(layout, tokenizer_of):
    tokenizer, pieces = tokenizer_of(layout), []
    stream = TextStream(ChatFormat(tokenizer).decode, [], pieces.append)
    stream.put(torch.tensor([[1]]))
    for token in tokenizer.encode("red 猫🙂 blue é猫", add_special_tokens=False)[:-1]:
        stream.put(torch.tensor([token]))
    assert {"猫", "🙂", "é"} <= set(pieces)
    stream.end()
    assert "".join(pieces) == stream.text == "red 猫🙂 blue é"


def test_a_seed_repeats_a_sampled_conversation(chat):
    first, again, other = (chat("gpt2", b"red\n", "--max_answer_seq_len", "8", "--seed", seed).out for seed in "112")
    assert first == again != other


def test_the_oldest_turns_go_when_the_context_is_full_and_the_system_turn_stays(chat, saying):
    prompts = saying("good")
    limits = ["--max_seq_len", "48", "--max_answer_seq_len", "8"]
    _, err = chat("qwen2", b"red\nblue\ngreen\ncat\n/clear\ndog\xff\n/exit\nbird\n", "--system", "quick", *limits)
    assert len(prompts) == 5
    assert all(prompt.startswith("<|im_start|>system\nquick<|im_end|>\n<|im_start|>user\n") for prompt in prompts)
    assert "red<|im_end|>\n<|im_start|>assistant\ngood<|im_end|>" in prompts[1]
    assert "red" not in prompts[3]
    assert "green" in prompts[3]
    assert "oldest turns are dropped" in err
    assert "good" not in prompts[4]


def test_control_characters_do_not_reach_the_terminal(chat, saying):
    saying("\x1b[2J\rred\x9b\n\tblue\u200d")
    assert chat("qwen2", b"hi\n").out == "\\x1b[2J\\rred\\x9b\n\tblue\u200d\n"


def test_ctrl_c_stops_an_answer_at_a_terminal_and_the_program_in_a_pipe(chat, saying):
    prompts = saying("slow", None)
    out, err = chat("qwen2", b"red\nblue\n", terminal=True)
    assert (out, err.count("(stopped)")) == ("slow\nslow\n", 2)
    assert "assistant\nslow<|im_end|>" in prompts[1]
    assert chat("qwen2", b"red\nblue\n", status=130).out == "slow\n"


def test_a_message_that_cannot_fit_is_refused_and_a_terminal_goes_on(chat, saying):
    prompts, typed = saying("good"), b"red " * 300 + b"\nblue\n"
    assert "Shorten it" in chat("qwen2", typed, status=2).err
    assert chat("qwen2", typed, terminal=True).out == "good\n"
    assert prompts == ["<|im_start|>user\nblue<|im_end|>\n<|im_start|>assistant\n"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--max_seq_len 300", "only 256 positions"),
        ("--max_answer_seq_len 256", "leaves no room"),
        ("--temperature 0 --top_p 0.5", "--top_p has no effect"),
        ("--max_seq_len 8 --system hello", "--system fills the whole context"),
    ],
)
def test_a_mistake_gives_one_message(arguments, message, chat):
    (line,) = chat("qwen2", b"", *arguments.split(), status=2).err.splitlines()
    assert message in line
