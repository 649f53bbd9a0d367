"""Records a network's operations as the methods of the .pte: XNNPACK delegates, with operators between them."""
