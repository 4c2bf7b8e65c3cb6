"""Plain text -> SFT rows that are trained whole, as in pre-training."""

from data_utils.tokenization.encoder import Encoder
from data_utils.tokenization.prompts import PromptRenderer
from data_utils.tokenization.truncation import TokenizedRows


def add_texts(
    texts: dict[int, str], prompts: PromptRenderer, encoder: Encoder, max_length: int, result: TokenizedRows
) -> None:
    """Each piece of a long text starts with the last token of the one before, so every token is predicted once."""
    kept = {index: _whole(text, prompts, encoder) for index, text in texts.items() if text.strip()}
    result.dropped.update(["empty text"] * (len(texts) - len(kept)))
    encoded = encoder.ids([text for _, text, _ in kept.values()])
    for (index, (opening, _, closing)), own in zip(kept.items(), encoded, strict=True):
        result.uncut_lengths.append(len(own))
        ids = opening + own + closing
        for start in range(0, len(ids) - 1, max_length - 1):
            piece = ids[start : start + max_length]
            result.rows.append((index, {"input_ids": piece, "label_spans": [0, len(piece)], "branches": []}))
        if len(ids) > max_length:
            result.cut["plain text divided into several rows, nothing lost"] += 1


def _whole(text: str, prompts: PromptRenderer, encoder: Encoder) -> tuple[list[int], str, list[int]]:
    """The text to tokenise, between the ids that it lacks."""
    chat_format = prompts.format
    bare = chat_format.without_stop(text)
    if prompts.is_rendered(text):
        return [], prompts.with_bos(text) + (chat_format.closing if bare == text else ""), []
    # Its own stop token may be another than the one that ends a document.
    closing = chat_format.text_closing if bare == text else encoder.ids([text.rstrip()[len(bare) :]])[0][-1:]
    opening = chat_format.text_opening
    bos = chat_format.tokenizer.bos_token
    if bos and bare.startswith(bos):
        bare = bare.removeprefix(bos)
        opening = [chat_format.tokenizer.bos_token_id]
    return opening, chat_format.control.escaped(bare, is_from_outside=True), closing
