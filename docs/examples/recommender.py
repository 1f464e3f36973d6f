"""A recommender's daily job: train, validate on a time split, refresh, filter, explain, export.

    python recommender.py [clicks.csv] [--plot loss.svg]

Each line of the CSV or Parquet file is a click. Its first two columns are the user and the item,
and its last is the time. Without a file it makes clicks. The plot needs matplotlib.
"""

import argparse
import os
import tempfile

import numpy as np
import pandas as pd
import tensorflow as tf

import inputfns as ifn


def made_clicks(users=2000, genres=12, films_each=50):
    """Return clicks that mostly follow each user's two genres. A few users come only at the end."""
    random = np.random.default_rng(0)
    user = np.arange(users).repeat(30)
    liked = random.integers(genres, size=(users, 2))[user, random.integers(2, size=len(user))]
    genre = np.where(random.random(len(user)) < 0.8, liked, random.integers(genres, size=len(user)))
    film = (films_each * random.random(len(user)) ** 2).astype(int)
    names = [f"genre{g}-film{f}" for g, f in zip(genre, film, strict=True)]
    time = np.where(user < users - 20, random.random(len(user)), 1)
    return pd.DataFrame({"user": user, "item": names, "time": time})


def read_clicks(path):
    table = pd.read_parquet(path) if path.endswith(".parquet") else pd.read_csv(path)
    return table.iloc[:, [0, 1, -1]].set_axis(["user", "item", "time"], axis=1)


def matrix(table):
    return ifn.wals_input_fn(table, row="user", col="item", duplicates="count")


def model_for(data, **options):
    return ifn.WALSMatrixFactorization(
        *data.shape, 16, unobserved_weight=1, row_weights=4, regularization_coeff=10, **options
    )


def plot(history, path):
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3), layout="constrained")
    axes = figure.subplots()
    axes.plot(history.index, history["loss"], marker=".")
    axes.set(xlabel="Sweep", ylabel="Loss", yscale="log", xticks=history.index[1::2])
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.yaxis.set_minor_formatter("{x:,.0f}")
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


def main():
    flags = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    flags.add_argument("clicks", nargs="?", help="a CSV or Parquet file")
    flags.add_argument("--plot", help="where to save the picture of the loss")
    args = flags.parse_args()
    clicks = (read_clicks(args.clicks) if args.clicks else made_clicks()).sort_values("time")
    folder = tempfile.TemporaryDirectory()

    # Yesterday: train on the past, and validate on the latest 5%.
    cut = len(clicks) * 95 // 100
    past, latest = matrix(clicks[:cut]), matrix(clicks[cut:])
    model = model_for(past, max_sweeps=30, model_dir=f"{folder.name}/yesterday")
    model.fit(past, validation=latest, patience=3)
    metrics = model.ranking_metrics(latest, exclude=past, unknown="popular", baseline=True)
    print(
        f"Recall@10 is {metrics['recall']:.3f}; popular items get {metrics['popular_recall']:.3f}."
    )
    print(f"{metrics['unknown_rows']} of those {metrics['rows']} users are new.")
    if args.plot:
        plot(model.history, args.plot)

    # Today: two iterations on all the clicks, from yesterday's folder.
    everything = matrix(clicks)
    model = model_for(everything, max_sweeps=4, warm_start_from=f"{folder.name}/yesterday")
    model.fit(everything).save(f"{folder.name}/today")

    print("\nFor the latest user, from what is in stock:")
    user, in_stock = clicks["user"].iloc[-1], model.col_ids[::2]
    best = model.recommend([user], k=3, exclude=everything, candidates=in_stock)
    print(best)
    print("\nThe first of those, because of:")
    print(model.explain(user, best["col_id"][0], everything).head(3))

    exported = model.export_saved_model(f"{folder.name}/exports", 3, everything, unknown="popular")
    served = tf.saved_model.load(os.fsdecode(exported))
    answer = served.signatures["from_history"](history=tf.constant(model.col_ids[:1]))
    print(f"\nFrom the export, for a visitor who clicked on {model.col_ids[0]}:")
    print(answer["col_ids"][0].numpy())
    folder.cleanup()


if __name__ == "__main__":
    main()
