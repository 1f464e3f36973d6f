"""From blocks of columns to tensors.

- `datasets` builds an input's `tf.data.Dataset`. `blocks` packs each block into a few arrays, and
  `bridge` carries those into TensorFlow.
- `failures` and `interrupts` get exceptions and Ctrl-C across the bridge.
- `starts` and `optimizer_start` say where a new iterator begins, and `resume` where an Estimator's
  input goes on from a checkpoint.
- `example_types`, `example_parser` and `late_parsing` parse `tf.train.Example`s.
- `tables` and `lookup` find keys inside a graph, `graph_utils` walks one, and `export_folders`
  names the folders of exports.
"""
