"""The training examples, on a tiny local model."""

import pytest
import torch

from tests.ranks import run_ranks
from tests.transformers_models.zoo import build, transformers

example = pytest.importorskip("examples.finetune_causal_lm")
long_example = pytest.importorskip("examples.train_long_context")
tokenizers = pytest.importorskip("tokenizers")

TEXT = "the café is shut\nthe ring is round\n" * 5


def _train(arguments):
    return example.train(example.parse_arguments(arguments), torch.device("cpu"))


def _save_inputs(tmp_path, text=TEXT):
    """Return the arguments that name them."""
    words = {word: index for index, word in enumerate(["?", *sorted(set(TEXT.split()))])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    build(num_attention_heads=9, hidden_size=36).save_pretrained(tmp_path)
    (tmp_path / "book.txt").write_text(text, encoding="utf-8")
    return [str(tmp_path / "book.txt"), f"--model={tmp_path}", "--learning-rate=1e-2"]


def _train_long(arguments):
    return long_example.train(long_example.parse_arguments(arguments), torch.device("cpu"))


@pytest.mark.extended
def test_long_training_follows_the_single_process_losses(tmp_path):
    arguments = [*_save_inputs(tmp_path, TEXT * 30), "--length=700"]  # more than a tile on each rank
    *right, after = _train([*arguments, "--steps=3"])
    for losses in run_ranks(2, _train_long, [*arguments, "--steps=2", f"--output={tmp_path / 'tuned'}"]):
        assert losses == pytest.approx(right, rel=1e-4)
    assert _train([*arguments, f"--model={tmp_path / 'tuned'}", "--steps=1"]) == pytest.approx([after], rel=1e-3)


def test_two_ranks_follow_the_single_process_losses(tmp_path):
    arguments = [*_save_inputs(tmp_path), "--length=17", "--steps=10"]
    right = _train(arguments)
    for losses in run_ranks(2, _train, [*arguments, f"--output={tmp_path / 'tuned'}"]):
        assert losses == pytest.approx(right, rel=1e-3)
    assert right[-1] < right[0] / 2
    assert _train([*arguments, f"--model={tmp_path / 'tuned'}", "--steps=1"])[0] < right[0] / 2


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_text_reads_alike_however_it_was_saved(tmp_path, encoding, line_end):
    (tmp_path / "book").write_bytes(TEXT.replace("\n", line_end).replace("é", "e\u0301", 1).encode(encoding))
    assert example.read_text(tmp_path / "book") == TEXT


@pytest.mark.parametrize(
    ("encoding", "text"), [("cp1252", TEXT), ("utf-16-le", "plain words")], ids=["cp1252", "utf-16"]
)
def test_an_encoding_with_no_mark_must_be_named(tmp_path, encoding, text):
    (tmp_path / "book").write_bytes(text.encode(encoding))
    with pytest.raises(SystemExit, match="--encoding"):
        example.read_text(tmp_path / "book")
    assert example.read_text(tmp_path / "book", encoding) == text
