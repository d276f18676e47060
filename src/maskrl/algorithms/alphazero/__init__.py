"""AlphaZero: training on what tree search finds."""
