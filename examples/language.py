"""Pre-trains a tiny language model on blocks of tokens from three weighted sources of text.

    torchrun --nproc-per-node 2 examples/language.py FOLDER --die-at 11
    torchrun --nproc-per-node 2 examples/language.py FOLDER

The second run ends with the same weights as an unbroken one. It needs the `tokenizers` library.
"""

import builtins
import inspect
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
from resume import fit, options, set_up
from tokenizers import Tokenizer
from torch import nn

import fastshard

CONTEXT, WIDTH = 64, 16
WEIGHTS = {"manual": 0.6, "code": 0.3, "docstrings": 0.1}


def write_texts(folder: Path) -> None:
    """Takes paragraphs from Python itself as documents."""
    sources = {
        "manual": "".join(topics.values()).split("\n\n"),
        "code": inspect.getsource(inspect).split("\n\n"),
        "docstrings": [value.__doc__ for value in [*vars(builtins).values(), *vars(os).values()] if callable(value)],
    }
    for name, texts in sources.items():
        with fastshard.ShardWriter(f"{folder}/{name}-%03d.tar", maxcount=200, verbose=0) as writer:
            for index, text in enumerate(filter(None, texts)):
                writer.write({"__key__": f"{index:06d}", "txt": text})


class TinyTransformer(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, nhead=2, dim_feedforward=64, dropout=0, batch_first=True)
        self.head = nn.Linear(WIDTH, vocabulary)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        causal = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        return self.head(self.layer(self.tokens(tokens) + self.positions.weight, causal, is_causal=True))


def loss(model: nn.Module, blocks: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(model(blocks[:, :-1]).flatten(0, 1), blocks[:, 1:].flatten())


def main(folder: Path, die_at: int | None, tokenizer_file: str | None) -> None:
    set_up(folder, write_texts)
    gpt2 = "openai-community/gpt2"
    tokenizer = Tokenizer.from_file(tokenizer_file) if tokenizer_file else Tokenizer.from_pretrained(gpt2)

    def tokenize(samples: list[dict]) -> list[list[int]]:
        return [encoding.ids for encoding in tokenizer.encode_batch_fast([sample["txt"] for sample in samples])]

    # Each source is cut into blocks before the mix, so the weights are shares of tokens and not of documents.
    sources = [
        fastshard.WebDataset(f"{folder}/{name}-*.tar", shardshuffle=True, seed=0)
        .shuffle(1000)
        .decode()
        .map_batched(tokenize)
        .blocks(CONTEXT + 1, separator=tokenizer.token_to_id("<|endoftext|>"))
        for name in WEIGHTS
    ]
    mixture = fastshard.mix(sources, list(WEIGHTS.values()), seed=0, epoch_size=128)
    loader = fastshard.DataLoader(mixture, batch_size=4, num_workers=1)
    fit(TinyTransformer(tokenizer.get_vocab_size()), loss, loader, folder, die_at)


if __name__ == "__main__":
    parser = options(__doc__)
    parser.add_argument("--tokenizer-file", help="a tokenizer.json with <|endoftext|> (default: GPT-2's, from the hub)")
    main(**vars(parser.parse_args()))
