"""What a fitted model answers: losses, projections, recommendations and a SavedModel.

A *query* is the vector that columns are ranked for. A side's *vectors* are its factors, joined with
any biases, so that a product of two is a score.

- `recommender.py`: the public methods, which take and give ids.
- `exclusions.py`, `choices.py`: the pairs and the columns that a call may not answer with.
- `ranking.py`: scores and top columns, by position.
- `answers.py`: ranks for known and unknown ids, and builds the tables.
- `metrics.py`: recall, NDCG and the other metrics of a ranking.
- `evaluation.py`: the losses of `evaluate`, and projections.
- `saved_model.py`, `served_graph.py`, `served_ranking.py`: the export, and its TensorFlow graph.
"""
