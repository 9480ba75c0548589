"""The inference server's routes, and the engines behind them."""
