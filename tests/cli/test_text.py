import torch

from steepest.cli import text

CPU = torch.device("cpu")


def test_a_file_from_windows_reads_as_any_other(tmp_path):
    content = "naïve 文字\n" * 200
    path = tmp_path / "book.txt"
    path.write_text(content, encoding="utf-8-sig", newline="\r\n")
    assert text.read(path) == content


def test_tokens_spell_the_text_and_its_last_tenth_is_held_out():
    corpus = text.Corpus.of("banana é🙂" * 9 + "zzzzzzzzz")
    assert corpus.alphabet == " abnzé🙂"
    assert "".join(corpus.alphabet[token] for token in corpus.train) == "banana é🙂" * 9
    assert "".join(corpus.alphabet[token] for token in corpus.held_out) == "zzzzzzzzz"


def test_targets_follow_inputs_and_every_window_is_drawn():
    inputs, targets = next(text.batches(torch.arange(10), 100, 8, CPU))
    assert inputs.shape == (100, 8)
    assert torch.equal(targets, inputs + 1)
    assert set(inputs[:, 0].tolist()) == {0, 1}


def test_batches_depend_on_their_seed_alone():
    first, again, other = (next(text.batches(torch.arange(1000), 8, 4, CPU, seed))[0] for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
