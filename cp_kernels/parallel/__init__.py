"""Everything that crosses ranks: the ring, Ulysses and the collectives beneath them."""
