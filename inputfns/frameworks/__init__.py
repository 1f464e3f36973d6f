"""Feeds a pipeline to Keras's `fit` and to PyTorch's `DataLoader`, and keeps its position there.

    keras_training.py    runs `inputfns.fit`: the callbacks, Ctrl-C, and when to save
    keras_epochs.py      maps Keras's epochs to the input's training steps, and supplies batches
    keras_backup.py      writes and reads the backup
    torch_dataset.py     the dataset of `InputFn.for_torch`

Each module loads its framework, so it is imported only by the call that needs it.
"""
