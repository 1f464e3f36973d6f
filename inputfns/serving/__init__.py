"""An input's steps as TensorFlow ops, the exports that hold them, and predictions for a table.

From a raw request to a model's features:

    values.py           moves columns into tensors, with their nulls
    requests.py         what a caller sends: plain tensors or Examples
    iso_times.py        parses dates and times that are sent as text
    steps.py            the ops of the options and of the built-in steps
    functions.py        the ops of a user's `map`, checked against Python
    preprocessing.py    chains all those

Exporting and scoring:

    models.py           a Keras model or an Estimator as one function
    export.py           writes the SavedModel
    predicting.py       `inputfns.predict`: goes through the rows, and gathers or writes results
    scorers.py          turns one chunk into predictions
    raw_rows.py         reads rows in the form that an export takes

In this package a step is always a step of the chain, and a window is one of `fn.windows`.
"""
