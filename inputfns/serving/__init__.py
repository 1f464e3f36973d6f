"""An input's steps as TensorFlow ops, the exports that hold them, and predictions for a table.

`values.py` moves columns into tensors. `steps.py` and `functions.py` have the ops of each step, and
`preprocessing.py` chains them. `requests.py` says what a caller sends, and `export.py` writes the
SavedModel. `predicting.py` and `scorers.py` score a table.
"""
