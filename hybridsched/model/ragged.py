"""Products of matrices of different sizes, as the table that one launch on any device reads.

It has a row of 64-bit integers for each field below, and a column for each product. Addresses and
strides are in bytes, and a result's rows lie end to end.
"""

A, A_ROW, A_COLUMN, B, B_ROW, B_COLUMN, C, ROWS, DEPTH, COLUMNS, FIELDS = range(11)

CPU_SIDE = 64
"""The longest side for a CPU's kernel. Beyond it, the cost of calling BLAS no longer matters."""
