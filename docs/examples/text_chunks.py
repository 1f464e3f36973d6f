"""Tokenize text once, cut it into chunks, and train a model of the next word.

A second run finds the chunks in the folder `cache`, and tokenizes only a sample.
"""

import os

import numpy as np
import pandas as pd
import tensorflow as tf

import inputfns as ifn

keras, CHUNK = tf.keras, 16

# Made-up documents of different lengths, which recite the days of the week.
if not os.path.exists("texts.parquet"):
    days = ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"] * 30
    texts = [" ".join(days[n % 7 : n % 7 + 20 + n % 150]) for n in range(3000)]
    pd.DataFrame({"text": texts}).to_parquet("texts.parquet")


def chunks(columns):
    """Each document gives as many whole chunks as it holds."""
    print(f"Tokenizing {len(columns['text'])} documents")
    found = []
    for text in columns["text"]:
        words = text.lower().split()
        found += [words[at - CHUNK : at] for at in range(CHUNK, len(words) + 1, CHUNK)]
    return {"words": np.array(found, object).reshape(-1, CHUNK)}


def shifted(columns):
    return {"words": columns["words"][:, :-1], "next": columns["words"][:, 1:]}


texts = ifn.parquet_input_fn("texts.parquet", cache_dir="cache", batch_size=256)
tokens = texts.flat_map(chunks).cache(key="words-1")
vocabulary = ifn.vocabularies(tokens, ["words"])
train = tokens.encode(vocabulary).map(shifted).replace(label="next", shuffle=True)

words, size = keras.Input((CHUNK - 1,), dtype="int64", name="words"), len(vocabulary["words"])
scores = keras.layers.Dense(size, "softmax")(keras.layers.Embedding(size, 8)(words))
model = keras.Model({"words": words}, scores)
model.compile(keras.optimizers.Adam(0.05), "sparse_categorical_crossentropy", metrics=["accuracy"])
history = ifn.fit(model, train, epochs=2, verbose=0).history
print(f"{train.num_rows:,} chunks, accuracy {history['accuracy'][-1]:.3f}")
