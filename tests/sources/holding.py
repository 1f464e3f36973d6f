"""Examples for worker processes, in a module that they can import without TensorFlow."""


class Holding:
    """Its examples are what `read(held, index)` gives."""

    def __init__(self, held, read, length=40):
        self.held, self.read, self.length = held, read, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return {"x": self.read(self.held, index)}
