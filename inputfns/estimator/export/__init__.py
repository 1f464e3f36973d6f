"""SavedModels: their inputs and outputs, how one is written, and which are kept.

- `signatures.py` has the receivers, which describe a request, and the outputs for prediction.
- `supervised.py` has the same for graphs that train or evaluate.
- `saved_model.py` builds the graphs and writes them with their weights.
- `exporters.py` decides when `train_and_evaluate` exports, and deletes old exports.
"""
