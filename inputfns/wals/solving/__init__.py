"""The objective, and the best factors for a block of rows.

- `objective.py`: the weights and the regularization, Gramians, and the loss of given factors.
- `solver.py`: cuts a block into tasks for the kernels, and solves hard rows in float64.
- `basis.py`: the coordinates that conjugate gradient works in.
- `biases.py`: the mean and the biases of a model for ratings.
"""
