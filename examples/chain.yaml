# The smallest kind of network file: two matrices and a vector, written out. The result is [2, 10].
equation: ab,bc,c->a
tensors:
  - [[1.0, 0.0], [3.0, 4.0]]
  - [[0.0, 1.0], [1.0, 0.0]]
  - [1.0, 2.0]
