"""`tf.contrib.learn.preprocessing.VocabularyProcessor`, which turns texts into rows of word ids.

It numbers words as contrib did. It saves JSON, and does not read the pickles that contrib saved.
"""

from __future__ import annotations

import collections
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from inputfns.errors import InputError
from inputfns.support.versioned_json import parse_record

__all__ = ["VocabularyProcessor"]

_UNKNOWN, _VERSION = "<UNK>", 1
# An acronym, or a word that the next capital ends, or else letters with apostrophes and hyphens.
_WORD = re.compile(r"[A-Z]{2,}(?![a-z])|[A-Z][a-z]+(?=[A-Z])|['\w-]+")


class _Words:
    """The ids of the words, from 1. The id 0 stands for any unknown word, and also pads a row."""

    def __init__(self, words: Iterable[str] = ()) -> None:
        self._reverse_mapping = [_UNKNOWN, *words]  # Programs read these two by contrib's names.
        self._mapping = {word: number for number, word in enumerate(self._reverse_mapping)}

    def __len__(self) -> int:
        return len(self._mapping)

    def get(self, word: str) -> int:
        return self._mapping.get(word, 0)

    def reverse(self, number: int) -> str:
        return self._reverse_mapping[number]


class VocabularyProcessor:
    """Turns each text into `max_document_length` word ids, cut short or padded with 0."""

    def __init__(
        self,
        max_document_length: int,
        min_frequency: int = 0,
        vocabulary: _Words | None = None,
        tokenizer_fn: Callable[[Iterable[str]], Iterable[Iterable[str]]] | None = None,
    ) -> None:
        self.max_document_length, self.min_frequency = max_document_length, min_frequency
        self.vocabulary_ = vocabulary or _Words()
        self._has_own_tokenizer = tokenizer_fn is not None
        self._split = tokenizer_fn or (lambda texts: map(_WORD.findall, texts))

    def fit(self, raw_documents: Iterable[str], unused_y: object = None) -> VocabularyProcessor:
        """Give the words of these texts their ids, and return `self`.

        Words are numbered in the order in which they first appear. With `min_frequency`, only those
        that appear more often than that get ids, and the commonest come first. A processor that
        already has words is left as it is.
        """
        if len(self.vocabulary_) == 1:  # It holds only "<UNK>".
            counts = collections.Counter(w for each in self._split(raw_documents) for w in each)
            words = [w for w in counts if counts[w] > self.min_frequency and w != _UNKNOWN]
            if self.min_frequency:
                words.sort(key=lambda word: (-counts[word], word))
            self.vocabulary_ = _Words(words)
        return self

    def transform(self, raw_documents: Iterable[str]) -> Iterator[np.ndarray]:
        for words in self._split(raw_documents):
            ids = [self.vocabulary_.get(each) for each in words][: self.max_document_length]
            yield np.pad(np.array(ids, np.int64), (0, self.max_document_length - len(ids)))

    def fit_transform(
        self, raw_documents: Iterable[str], unused_y: object = None
    ) -> Iterator[np.ndarray]:
        documents = list(raw_documents)
        return self.fit(documents).transform(documents)

    def reverse(self, documents: Iterable[Iterable[int]]) -> Iterator[str]:
        return (" ".join(map(self.vocabulary_.reverse, ids)) for ids in documents)

    def save(self, filename: str) -> None:
        """Write the words and the length to a local JSON file, which `restore` reads.

        A `tokenizer_fn` cannot be stored, so a processor that has one is refused.
        """
        if self._has_own_tokenizer:
            raise InputError("a tokenizer_fn cannot be saved.", "Fit the processor in each run.")
        words = self.vocabulary_._reverse_mapping[1:]  # `_Words` puts "<UNK>" back at the id 0.
        record = {"version": _VERSION, "length": self.max_document_length, "words": words}
        Path(filename).write_text(json.dumps(record))

    @classmethod
    def restore(cls, filename: str) -> VocabularyProcessor:
        remedy = "contrib wrote a pickle, which is not read. Fit a processor on the same texts."
        fields = {"length": int, "words": list}
        data = Path(filename).read_bytes()
        record = parse_record(data, filename, newest=_VERSION, remedy=remedy, fields=fields)
        return cls(record["length"], vocabulary=_Words(record["words"]))
