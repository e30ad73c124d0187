"""The optimiser, the jitted steps, and the loop around them. None of it knows which model it trains."""
