"""The sentence layer, with a small encoder that is blind to all that real ones are nearly blind to."""

import json
import random
from pathlib import Path

import faiss
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from safetensors.numpy import load_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer
from texts import HAN, WORDS, run, write

from data_utils.dedup import store
from data_utils.dedup.match import encoder, inverted_lists
from data_utils.dedup.match.alignment import align
from data_utils.dedup.match.wording import is_statement, may_mean_the_same, words_of
from data_utils.dedup.rows import inputs
from data_utils.errors import DataError

SYNONYMS = {word: f"{word}x" for word in WORDS}
TRANSLATIONS = dict(zip(WORDS, HAN, strict=False))


def words(seed, count, vocabulary=WORDS[50:]):
    """None comes twice: the guards take a word that is reworded in only one place for one that has moved."""
    return random.Random(str(seed)).sample(vocabulary, count)


def text(seed, count):
    return " ".join(words(seed, count))


def save_encoder(folder, multilingual, layers=0):
    """A bag of words: a synonym or a translation has its word's vector, and every unknown word the same."""
    senses = {"[PAD]": "", "[UNK]": ""} | {word: word for word in WORDS}
    for others in (SYNONYMS, TRANSLATIONS)[: 1 + multilingual]:
        senses |= {other: word for word, other in others.items()}
    senses |= dict.fromkeys(map(chr, range(0x7000, 0x7400)) if multilingual else (), "")
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(senses)}, "[UNK]"))
    core.normalizer, core.pre_tokenizer = (
        tokenizers.normalizers.BertNormalizer(),
        tokenizers.pre_tokenizers.BertPreTokenizer(),
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[PAD]", model_max_length=64).save_pretrained(
        folder
    )
    sizes = {"hidden_size": 96, "num_attention_heads": 1, "intermediate_size": 4, "max_position_embeddings": 64}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=len(senses), num_hidden_layers=layers, **sizes))
    rows = {word: at for at, word in enumerate(["", *WORDS])}
    vectors = torch.randn(len(rows), 96, generator=torch.Generator().manual_seed(0))
    model.embeddings.word_embeddings.weight.data = vectors[[rows[word] for word in senses.values()]]
    for layer in model.encoder.layer:  # so that its attention is far from even
        for seed, part in enumerate([layer.attention.self.query, layer.attention.self.key]):
            part.weight.data = 0.15 * torch.randn(96, 96, generator=torch.Generator().manual_seed(seed))
    model.save_pretrained(folder)
    SentenceTransformer(modules=[Transformer(str(folder)), Pooling(96)]).save(str(folder), create_model_card=False)
    return str(folder)


@pytest.fixture(scope="module")
def semantic(tmp_path_factory):
    return {
        "layers": "url,document,paragraph,sentence,span",
        "encoder": save_encoder(tmp_path_factory.mktemp("en"), False),
    }


def reworded(sentence):
    return " ".join(SYNONYMS.get(word, word) if at % 2 else word for at, word in enumerate(sentence.split()))


def test_paraphrases_go_and_only_survivors_are_embedded(semantic, monkeypatch):
    embedded, embed = [], encoder.Encoder.embed
    monkeypatch.setattr(
        encoder.Encoder, "embed", lambda self, texts, threads: embedded.extend(texts) or embed(self, texts, threads)
    )
    rows = [
        text(0, 20),
        text(1, 20),
        text(0, 20).upper(),
        f"{text(1, 20)} {WORDS[0]}",
        reworded(text(0, 20)),
        "",
        "red",
    ]
    result = run(rows, **semantic)
    assert {line["row"]: line["layer"] for line in result.log} == {2: "url", 3: "document", 4: "sentence"}
    assert embedded == [rows[0], rows[1], rows[4]]
    assert 4 not in run(rows).gone


def test_a_row_whose_keeper_goes_is_verified_against_the_one_that_stays(semantic):
    sentence = text(0, 80)
    rows = [sentence, reworded(sentence), *(f"{reworded(sentence)} {word}" for word in WORDS[:50])]
    result = run(rows, **semantic)
    assert result.gone == dict.fromkeys(range(1, 52), 0)
    assert {line["layer"] for line in result.log} == {"sentence"}


@pytest.mark.slow
@pytest.mark.parametrize("rows_per_list", [128, 8], ids=["every list", "some lists"])
def test_clusters_larger_than_one_search_come_down_to_one(rows_per_list, semantic, monkeypatch):
    monkeypatch.setattr(inverted_lists, "_ROWS_PER_LIST", rows_per_list)
    rng = random.Random(0)
    topics = [*range(400), *(rng.randrange(3) for _ in range(200)), *range(100, 200)]
    rows = [" ".join(rng.choice([word, SYNONYMS[word]]) for word in words(topic, 16)) for topic in topics]
    result = run(rows, **semantic)
    assert result.gone == {row: topics[row] for row in range(400, 700)}
    assert run(result.rows, **semantic).gone == {}


def test_the_layer_leaves_the_threads_of_a_later_training_run_alone(semantic):
    before = torch.get_num_threads(), faiss.omp_get_max_threads()
    sentence = text(0, 16)
    assert run([sentence, reworded(sentence)], **semantic | {"threads": max(before) + 1}).gone == {1: 0}
    assert (torch.get_num_threads(), faiss.omp_get_max_threads()) == before


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("Ann has 3 red apples", "Ann owns three red apples", True),
        ("Ann has 3 red apples", "Ann has 4 red apples", False),
        ("It is -3 degrees out", "It is 3 degrees out", False),
        ("What is 6 - 2 then", "What is 6 + 2 then", False),
        ("Take 3 from 5 now", "Take 5 from 3 now", False),
        ("The drug is safe to take", "The drug isn't safe to take", False),
        ("The drug is not safe to take", "The drug isn't safe to take", True),
        ("The drug is safe to take", "The drug is unsafe to take", False),
        ("The dog bit the man", "The man bit the dog", False),
        ("He is a friend of the king", "He is a king of the friend", False),
        ("We flew from Rome to Oslo", "We flew from Oslo to Rome", False),
        ("We sell cats and dogs here", "We sell dogs and cats here", True),
        ("In 1990 the old mill closed", "The old mill closed in 1990", True),
        ("She went to Oslo with Ann", "She went with Ann to Oslo", True),
        ("She went to Oslo with Ann", "She went to Ann with Oslo", False),
        ("He was born on 4 May there", "He was born on May 4 there", True),
        ("After the long war, Ann left town", "Ann left town after the long war", True),
        ("They met the king's army", "They met the army of the king", True),
        ("They met the king's army", "They met the army's king", False),
        ("It lies on the River Leurda", "It lies on the Leurda River", True),
        ("We sell cats, hens, and dogs", "We sell dogs, hens and cats", True),
        ("He saw King Olaf and Ann", "He saw King Ann and Olaf", False),
        ("Subtract 3 and 5 now", "Subtract 5 and 3 now", False),
        ("A wide storm with a small eye", "A small storm with a broad eye", False),
        ("Ann won the race and Bo lost the bet", "Ann won the race and Bo lost the race", False),
        ("What is the capital of Peru?", "What is the capital of Chile?", False),
        ("Find the largest prime here", "Find the smallest prime here", False),
        ("\u732b\u8ffd\u72d7", "\u72d7\u8ffd\u732b", False),
    ],
)
def test_the_guards(first, second, same):
    assert may_mean_the_same(words_of(first), words_of(second), True) == same
    assert may_mean_the_same(words_of(second), words_of(first), True) == same


def test_the_guards_and_listed_terms_overrule_the_encoder(semantic):
    Path("terms.txt").write_text("aspirin\n")
    rows = [
        f"{form(text(0, 20))} {word}"
        for form, word in ((str, "5"), (reworded, "6"), (str, "aspirin"), (reworded, "pills"))
    ]
    assert run(rows, **semantic).gone == {3: 2}
    assert run(rows, domain_terms="terms.txt", **semantic).gone == {}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The mill closed in 1990.", True),
        ('After the war it was called "Old Mill".', True),
        ("\u732b\u5728\u8ffd\u72d7\u3002", True),
        ("The mill closed. Who built it?", False),
        ("Which of these is a mill.", False),
        ("Order the mills by age.", False),
        ("For each mill, write a poem.", False),
        ("The mill is yours if you want it.", False),
        ("Review: a fine mill. Sentiment:", False),
        ("\u8bf7\u8ffd\u72d7\u3002", False),
    ],
)
def test_only_plain_sentences_are_statements(text, expected):
    assert is_statement(text) == expected


def test_the_alignment_pairs_equal_words_once_and_in_long_runs():
    rng = random.Random(0)
    for _ in range(200):
        first = rng.choices(range(12), k=rng.randrange(40))
        second = rng.choices(range(12), k=rng.randrange(40))
        pairs = align(first, second, [True] * len(first))
        assert all(first[own] == second[other] for own, other in pairs.items())
        assert len(set(pairs.values())) == len(pairs)
        assert align(first, first, [True] * len(first)) == {at: at for at in range(len(first))}
    assert align([1, 9, 1, 2, 3], [1, 2, 3], [True] * 5) == {2: 0, 3: 1, 4: 2}
    assert len(align([1, 2] * 20_000, [2, 1] * 20_000, [True] * 40_000)) > 39_900


@pytest.mark.parametrize(
    ("form", "goes"),
    [
        (lambda words: f"{words}.", True),
        (lambda words: f"{words}?", False),
        (lambda words: f"Write {words}.", False),
        (lambda words: {"prompt": f"{words}.", "completion": "Yes"}, False),
    ],
    ids=["statement", "question", "command", "prompt"],
)
def test_one_other_word_makes_another_task(form, goes, semantic):
    """Of 60 words, so that it moves the vector no more than a statement's rewording may."""
    frame = words(0, 58)
    # With a synonym elsewhere, the rows are too far apart for their tokens to decide.
    slots = [(WORDS[5], WORDS[0]), (SYNONYMS[WORDS[5]], WORDS[1]), (SYNONYMS[WORDS[5]], SYNONYMS[WORDS[0]])]
    rows = [form(" ".join([*frame[:10], one, *frame[10:30], other, *frame[30:]])) for one, other in slots]
    assert run(rows, **semantic | {"layers": "sentence"}).gone == ({1: 0, 2: 0} if goes else {2: 0})


def test_one_other_word_in_a_short_statement_is_no_paraphrase(semantic):
    assert run([f"{text(seed, 11)} {word}." for seed in range(40) for word in WORDS[:2]], **semantic).gone == {}


@pytest.mark.parametrize("from_release", [False, True])
def test_a_long_context_does_not_outweigh_its_question(from_release, semantic):
    context = " ".join(f"{text(sentence, 12)}." for sentence in range(12))
    question = text("question", 11)
    settings = semantic | {"layers": "sentence", "index": "index"}
    run([f"{context} {question} {WORDS[0]}?"], output="first.jsonl", **settings)
    if from_release:
        forget_what_the_release_did_not_store(Path("index"))
    rows = [f"{context} {question} {word}?" for word in (WORDS[1], f"{WORDS[0]} {WORDS[2]}", SYNONYMS[WORDS[0]])]
    assert run(rows, **settings).gone == {2: None}


def forget_what_the_release_did_not_store(index):
    manifest = json.loads((index / "manifest.json").read_text())
    del manifest["settings"]["methods"]
    [stored] = manifest["runs"]
    for name in stored["shards"][0]["vectors"]:
        path = index / stored["folder"] / name
        arrays = {name: array for name, array in load_file(path).items() if name not in ("sizes", "tasks")}
        store.write_arrays(str(path), arrays, 0)
        stored["files"][name] = path.stat().st_size
    (index / "manifest.json").write_text(json.dumps(manifest))


def test_another_question_word_makes_another_task(semantic):
    rows = [f"{text(0, 6)} {ask} {text(1, 6)}?" for ask in ("who is", "where is", "what is", "which is", "what one")]
    assert run(rows, **semantic | {"layers": "sentence"}).gone == {3: 2}


def test_a_shared_opening_or_a_short_answer_makes_no_duplicate(semantic):
    opening = "".join(" ".join(WORDS[at : at + 10]) + " \n" for at in range(0, 50, 10))
    rows = [{"prompt": f"{opening} {text(row, 8)}", "completion": "Yes"} for row in range(5)]
    rows += [
        {"prompt": f"{opening} {reworded(text(row, 8))}", "completion": answer}
        for row, answer in enumerate(["yes", "Sure"])
    ]
    assert run(rows, **semantic).gone == {5: 0}


def test_a_reworded_pair_goes_unless_it_is_flipped(semantic):
    prompt, good, bad = text(0, 30), text(1, 20), text(2, 20)
    rows = [[prompt, good, bad], map(reworded, [prompt, bad, good]), map(reworded, [prompt, good, bad])]
    assert run([dict(zip(["prompt", "chosen", "rejected"], row, strict=True)) for row in rows], **semantic).gone == {
        2: 0
    }


def test_a_preference_for_a_form_is_not_judged_by_meaning(semantic):
    good = text(1, 20)
    rows = [{"prompt": text(0, 20), "chosen": f"{good}, too", "rejected": f"{good} {end}"} for end in ("too", "is too")]
    assert run(rows, **semantic | {"layers": "sentence"}).gone == {}


def test_only_a_multilingual_encoder_judges_other_scripts(semantic, tmp_path):
    sentences = [words(row, 12, list(TRANSLATIONS)) for row in range(6)]
    rows = [" ".join(sentences[0]), *("".join(map(TRANSLATIONS.get, each)) for each in sentences)]
    result = run(rows, **semantic)
    assert (result.gone, "6 rows in a script" in result.summary["notes"][0]) == ({}, True)
    assert run(rows, layers="sentence", encoder=save_encoder(tmp_path / "many", True)).gone == {1: 0}


def test_an_index_and_an_evaluation_set_hold_meanings_too(semantic):
    long = f"{text(0, 12)}. {text(1, 12)}."
    run([long, text(2, 12)], "day1.jsonl", index="index", **semantic)
    Path("day1.jsonl").unlink(), Path("out.jsonl").unlink()
    rows = [reworded(text(2, 12)), text(3, 12), reworded(long), reworded(text(4, 12))]
    result = run(rows, index="index", against=write("eval.jsonl", [text(4, 12)]), **semantic)
    assert [(line["row"], line.get("index_row"), line.get("against_row")) for line in result.log] == [
        (0, 1, None),
        (2, 0, None),
        (3, None, 0),
    ]
    with pytest.raises(DataError, match="another encoder"):
        run(rows, index="index")


def test_an_encoder_with_pickled_weights_is_refused(semantic):
    model = SentenceTransformer(semantic["encoder"])
    model.append(Dense(96, 8))
    model.save("pickled", create_model_card=False)
    weights = next(Path("pickled").glob("*Dense/model.safetensors"))
    weights.unlink()
    torch.save(model[-1].state_dict(), weights.with_name("pytorch_model.bin"))
    with pytest.raises(DataError, match="a pickle"):
        run(["red"], layers="sentence", encoder="pickled")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"methods": "attention"}, "attention has no effect without the sentence layer"),
        ({"methods": "word_vectors", "layers": "url"}, "without the document layer"),
        ({"methods": "atention"}, "Did you mean"),
        ({"methods": ""}, "takes any of"),
        ({"methods": "none,topic", "layers": "sentence"}, "not both"),
    ],
)
def test_a_method_that_cannot_take_effect_is_refused(settings, message):
    with pytest.raises(DataError, match=message):
        run(["red"], **settings)


def test_an_index_insists_on_the_methods_that_change_what_it_holds(semantic, tmp_path):
    method = "attention"
    semantic = semantic | {"encoder": save_encoder(tmp_path / "encoder", False, layers=1)}
    run([text(0, 12)], index="plain", output="plain.jsonl", methods="none", **semantic)
    run([text(0, 12)], index="other", output="other.jsonl", methods=method, **semantic)
    with pytest.raises(DataError, match=f"made without {method}"):
        run(["red"], index="plain", methods=method, **semantic)
    with pytest.raises(DataError, match=f"made with --methods {method}"):
        run(["red"], index="other", **semantic)
    assert run([reworded(text(0, 12))], index="other", methods=f"{method},adaptive", **semantic).gone == {0: None}


def test_attention_weights_each_token_by_what_it_receives(tmp_path):
    name = save_encoder(tmp_path, False, layers=1)
    texts = [text(0, 12), text(1, 5)]  # in one batch, so that the second is padded
    found = encoder.load_encoder(name, by_attention=True).embed(texts, 1)
    model = transformers.AutoModel.from_pretrained(name, attn_implementation="eager")
    for sentence, vector, mean in zip(texts, found, encoder.load_encoder(name).embed(texts, 1), strict=True):
        ids = transformers.AutoTokenizer.from_pretrained(name)(sentence, return_tensors="pt")["input_ids"]
        output = model(ids, output_attentions=True)
        expected = output.attentions[0][0, 0].sum(dim=0) @ output.last_hidden_state[0]
        np.testing.assert_allclose(vector, (expected / expected.norm()).detach(), atol=1e-3)
        assert np.abs(vector - mean).max() > 0.01
    run(texts, layers="sentence", encoder=name, methods="attention", index="index")
    np.testing.assert_allclose(load_file(next(Path("index").glob("*/0.overview*")))["vectors"], found, atol=1e-3)


def test_attention_needs_an_encoder_that_has_it(semantic):
    with pytest.raises(DataError, match="needs an encoder with attention layers"):
        run(["red"], methods="attention", **semantic)


def test_adaptive_asks_for_more_where_all_rows_are_alike(semantic, monkeypatch):
    def pair(seed, topic):
        first = f"{frame} {text(seed, 4)}"
        second = f"{' '.join(map(SYNONYMS.get, frame.split()))} {text(seed, 2)} {text(f'other {seed}', 2)}"
        return [{"text": each, "topic": topic} for each in (first, second)]

    frame = " ".join(WORDS[:22])
    rows = [{"text": f"{frame} {text(row, 12)}", "topic": "alike"} for row in range(40)]
    rows += [{"text": text(row, 16), "topic": "varied"} for row in range(100, 140)]
    settings = semantic | {"layers": "sentence"}
    for topic, goes in (("alike", False), ("varied", True)):
        assert run(rows + pair(200, topic), methods="none", **settings).gone == {81: 80}
        assert run(rows + pair(200, topic), methods="adaptive", **settings).gone == ({81: 80} if goes else {})
    monkeypatch.setattr(inputs, "BLOCK_BYTES", 2000)
    assert run(rows + pair(200, "alike"), methods="adaptive", threads=2, **settings).gone == {}


def test_context_reads_a_short_answer_with_its_prompt(semantic):
    prompt = words(0, 20)
    echo = " ".join(prompt[:3])
    answers = [WORDS[0], f"{echo} is {WORDS[0]}", f"{echo} is {WORDS[1]}", f"{echo} is not {WORDS[0]}"]
    answers += [prompt[5], f"{prompt[6]} over {prompt[5]}"]
    rows = [{"prompt": " ".join(prompt), "completion": answer} for answer in answers]
    settings = semantic | {"layers": "sentence"}
    assert run(rows, methods="none", **settings).gone == {}
    assert run(rows, methods="context", **settings).gone == run(rows, **settings).gone == {1: 0}


def test_topic_keeps_paraphrases_of_different_topics_apart(semantic):
    sentence = words(0, 12)
    topics = ["art", "law", " Law", None]
    rows = [
        {"text": " ".join([*map(SYNONYMS.get, sentence[: 3 * at]), *sentence[3 * at :]]), "topic": topic}
        for at, topic in enumerate(topics)
    ]
    assert set(run(rows, methods="none", **semantic).gone) == {1, 2, 3}
    gone = run(rows, methods="topic", **semantic).gone
    assert (set(gone), gone[2]) == ({2, 3}, 1)


@pytest.mark.parametrize(
    ("frame", "word", "synonym", "contrary"),
    [
        ("Write a {} poem about the sea.", "short", "brief", "long"),
        ("Make this tune {}.", "faster", "quicker", "slower"),
        ("Which is the {} lake in Africa?", "largest", "biggest", "deepest"),
        ("Give me the {} recipe.", "easiest", "simplest", "hardest"),
        ("What are the {} of remote work?", "advantages", "benefits", "drawbacks"),
        ("Workers {} wear a helmet.", "may", "can", "must"),
        ("It {} rain.", "might", "could", "will"),
        ("{} of the passengers survived.", "Some", "Several", "All"),
    ],
)
def test_a_contrary_word_changes_the_meaning_and_a_synonym_does_not(frame, word, synonym, contrary):
    own, same, other = (words_of(frame.format(each)) for each in (word, synonym, contrary))
    assert may_mean_the_same(own, same, True)
    assert not may_mean_the_same(own, other, True)
    assert not may_mean_the_same(other, same, True)


def test_both_sides_of_a_contrast_may_be_reworded():
    assert may_mean_the_same(
        words_of("A big house has a little door."), words_of("A large house has a small door."), True
    )
