"""Plans: who holds which positions, and what each rank computes and sends. Plain Python, without torch."""
