"""The work of a recurrent layer between its two matmuls: the convolution, the recurrence and the gated norm."""
